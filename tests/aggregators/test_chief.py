import json
import string

import h5py
import numpy as np
import pytest
import torch

from histovault import InputError
from histovault.plugin import Bags, ModelShape
from histovault.plugin.catalogue import Catalogue
from histovault_plugins.aggregators.chief_contrast import MemoryBanks
from histovault_plugins.aggregators.chief_organs import organ_key
from support.published import chief_checkpoint, chief_forward

SPEC = Catalogue().aggregator("chief")


def chief(width=768, outputs=2, organs=(), **settings):
    torch.manual_seed(0)
    return SPEC.build(ModelShape(width, outputs, covariates={"organ": organs}), {**SPEC.settings, **settings})


def bags(features, *organs):
    covariates = {"organ": torch.tensor(organs)} if organs else {}
    return Bags(features, torch.ones(features.shape[:2], dtype=bool), covariates=covariates)


def test_the_published_survival_checkpoint_gives_its_logits(data):
    model = chief().eval()
    published = torch.load(data / "features/chief_survival_rcc.pt", weights_only=True, map_location="cpu")
    assert not model.load_state_dict(SPEC.read_checkpoint(published), strict=False).unexpected_keys
    with h5py.File(data / "features/stamp_legacy.h5") as file:
        output = model(bags(torch.tensor(file["feats"][:]).float()[None]))
    assert output.logits[0].tolist() == pytest.approx([-0.0236, 1.6175], abs=1e-4)
    assert output.tile_scores.argmax() == 516


def test_a_pretrained_checkpoint_brings_its_organ_table():
    published, features = chief_checkpoint(), torch.randn(30, 768)
    model = chief(organs=("Colon", "brain")).eval()
    model.load_state_dict(SPEC.read_checkpoint(published))
    output = model(bags(features.expand(3, -1, -1), 0, 1, -1))
    for row, organ_row in enumerate([13, 0, None]):
        logits, embedding = chief_forward(published, features, organ_row)
        torch.testing.assert_close(output.logits[row], logits, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.embedding[row], embedding, atol=1e-4, rtol=1e-4)


def test_an_organ_that_the_pretrained_table_lacks_is_refused():
    model = chief(organs=("colorectal",))
    model.load_state_dict(SPEC.read_checkpoint(chief_checkpoint()), strict=False)
    with pytest.raises(InputError, match=r"'colorectal'.*colon"):
        model(bags(torch.randn(1, 5, 768), 0))


def test_another_models_checkpoint_is_refused():
    with pytest.raises(InputError, match="not a CHIEF checkpoint"):
        SPEC.read_checkpoint({"fc.weight": torch.zeros(2, 2)})


def test_without_text_vectors_organs_are_still_told_apart():
    logits = chief(8, organs=("lung", "tongue")).eval()(bags(torch.ones(2, 3, 8), 0, 1)).logits
    assert not torch.allclose(logits[0], logits[1])


@pytest.fixture(scope="module")
def tiny_clip(tmp_path_factory):
    """CLIP's architecture and tokenizer with random weights."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("clip")
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config={**tower, "vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53},
        vision_config={**tower, "image_size": 32},
        projection_dim=12,
    )
    clip = transformers.CLIPModel(config).eval()
    clip.save_pretrained(folder)
    return folder, clip, transformers.AutoTokenizer.from_pretrained(folder)


def test_organ_vectors_are_clips_embeddings_of_the_prompt_and_are_saved(tiny_clip):
    folder, clip, tokenizer = tiny_clip
    model = chief(8, organs=("lung", "Soft tissue"), text_encoder=str(folder), text_width=12)
    batch = bags(torch.ones(2, 3, 8), 0, 1)
    model(batch)
    for organ in ("lung", "soft tissue"):
        prompt = tokenizer([f"This is a histopathological image of the {organ}"], return_tensors="pt")
        expected = clip(**prompt, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds[0]
        found = model.text.get_buffer(organ_key(organ))
        torch.testing.assert_close(found / found.norm(), expected)
    elsewhere = chief(8, organs=("lung", "Soft tissue"), text_encoder=str(folder / "gone"), text_width=12)
    elsewhere.load_state_dict(model.state_dict())
    torch.testing.assert_close(elsewhere.eval()(batch).logits, model.eval()(batch).logits)


def test_a_text_encoder_that_does_not_fit_is_explained(tiny_clip, tmp_path):
    for source, remedy in [(tiny_clip[0], "text_width=12"), (tmp_path, "did not load")]:
        with pytest.raises(InputError, match=remedy):
            chief(8, organs=("lung",), text_encoder=str(source))(bags(torch.ones(1, 3, 8), 0))


def test_the_contrast_is_khoslas_loss_within_each_organ():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(30, 5))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    labels, organs = random.choice([0, 1, 1, np.nan], 30), np.arange(30) % 2
    expected = 0.0
    for new in range(24, 30):
        # A bank of 12 holds all of an organ's earlier patients.
        bank = [old for old in range(24) if organs[old] == organs[new] and not np.isnan(labels[old])]
        odds = {old: np.exp(vectors[new] @ vectors[old] / 0.5) for old in bank}
        terms = [-np.log(odds[old] / sum(odds.values())) for old in bank if labels[old] == labels[new]]
        expected += np.mean(terms) / 6 if terms else 0
    banks, parts = MemoryBanks(12, 0.5), [torch.tensor(each) for each in (vectors, labels[:, None], organs)]
    assert banks.contrast(*(part[:24] for part in parts)) == 0
    assert banks.contrast(*(part[24:] for part in parts)) == pytest.approx(expected, rel=1e-5)
    assert [len(kept) for kept, _ in banks.banks.values()] == [12, 12]


def test_the_instance_branch_learns_the_most_attended_tiles_from_the_least():
    model = chief(8, 1, hidden=32, attention_hidden=16, dropout=0.0, instance_tiles=2)
    batch, optimiser = bags(torch.randn(16, 20, 8)), torch.optim.Adam(model.instance.parameters(), 0.03)
    for _ in range(60):
        optimiser.zero_grad()
        model.auxiliary_loss(batch, output := model(batch), torch.full((16, 1), torch.nan)).backward()
        optimiser.step()
    judged = model.instance(output.extras["tiles"])[..., 0].gather(1, output.tile_scores.argsort(1))
    assert (judged[:, -2:] > 0).float().mean() > 0.95
    assert (judged[:, :2] < 0).float().mean() > 0.95
