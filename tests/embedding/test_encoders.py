"""Where published weights cannot be had, the architecture and its loading are tested with random ones."""

import json
import re
from dataclasses import replace

import h5py
import numpy as np
import openslide
import pytest
import timm
import torch
import torchvision
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

from histovault import InputError, Project
from histovault.embedding.engine import Engine, probe_image, resize, weights_digest
from histovault.embedding.fusion import FusedConvolution, fuse_convolutions
from histovault.hardware import cpu_has_bfloat16
from histovault.plugin import EncoderRequest
from histovault.plugin.catalogue import Catalogue
from histovault_plugins.encoders import weights
from histovault_plugins.encoders.networks import Pooled, untrained
from histovault_plugins.encoders.specs import ENCODERS
from histovault_stores.bag import Bag
from histovault_stores.recipe import Recipe
from support import published
from support.published import put_in_cache
from support.slides import tissue, toy_encoder, write_svs

encoder = Catalogue().encoder
titan, hub_cache = published.titan, published.hub_cache


def cosines(ours, theirs):
    return torch.cosine_similarity(torch.as_tensor(ours).float(), torch.as_tensor(theirs).float()).numpy()


def by_torchvision(tiles, how):
    """The usual preparation, as other tools do it."""
    steps = [transforms.ToTensor(), transforms.Normalize(how.mean, how.std)]
    if how.input_px:
        filter_ = transforms.InterpolationMode(how.interpolation)
        steps = [
            transforms.Resize(how.resize_px or how.input_px, filter_),
            transforms.CenterCrop(how.input_px),
            *steps,
        ]
    return torch.stack([transforms.Compose(steps)(Image.fromarray(tile)) for tile in tiles])


def test_resnet50_gives_tridents_features(data, tmp_path):
    with h5py.File(data / "features" / "trident_resnet50_CMU-1-Small-Region.h5") as file:
        theirs = dict(zip(map(tuple, file["coords"][:].tolist()), file["features"][:], strict=True))
    project = Project(tmp_path)
    project.embed(
        data / "slides" / "CMU-1-Small-Region.svs", features="f", mpp=0.499, min_tissue=0, workers=0
    )
    bag = project.features("f").read("CMU-1-Small-Region")
    ours = dict(zip(zip(bag.x.tolist(), bag.y.tolist(), strict=True), bag.features, strict=True))
    # Five of its tiles reach past the slide, where it pads with black. Ours never do, so those are fed in.
    past_the_edge = [corner for corner in theirs if corner[1] + 256 > 2967]
    with openslide.OpenSlide(data / "slides" / "CMU-1-Small-Region.svs") as slide:
        padded = [np.array(slide.read_region(at, 0, (256, 256)).convert("RGB")) for at in past_the_edge]
    ours |= zip(past_the_edge, Engine(encoder("resnet50")).embed(padded), strict=True)
    assert cosines(np.stack([ours[corner] for corner in theirs]), np.stack([*theirs.values()])).min() >= 0.999
    precision = project.features("f").record("CMU-1-Small-Region").precision
    assert precision == ("bfloat16" if cpu_has_bfloat16() else "float32") or torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "timm_name", "arguments"),
    [
        ("dinov2-small", "vit_small_patch14_dinov2.lvd142m", {"img_size": 224}),
        ("timm:resnet18.a1_in1k", "resnet18.a1_in1k", {}),
        ("timm:hf-hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k", {}),
    ],
)
def test_open_encoders_agree_with_timm_in_float32_through_openslide(data, name, timm_name, arguments):
    with openslide.OpenSlide(data / "slides" / "CMU-1-Small-Region.svs") as slide:
        tiles = [np.array(slide.read_region((900, y), 0, (448, 448)).convert("RGB")) for y in (0, 900, 1800)]
    spec = encoder(name)
    reference = timm.create_model(timm_name, pretrained=True, num_classes=0, **arguments).eval()
    with torch.no_grad():
        expected = reference(by_torchvision(tiles, spec.preprocessing))
    assert cosines(Engine(spec).embed(tiles), expected).min() >= 0.997


@pytest.mark.parametrize("how", list(dict.fromkeys(s.preprocessing for s in ENCODERS)))
def test_preprocessing_is_torchvisions(how):
    ours = resize(probe_image(), how, 256).permute(2, 0, 1) / 255
    theirs = by_torchvision([probe_image()], replace(how, mean=(0, 0, 0), std=(1, 1, 1)))[0]
    assert (ours - theirs).abs().max() <= 2.1 / 255


# Millions of parameters, as each model's paper or card gives them.
PUBLISHED_SIZES = {
    **{"uni": 303, "uni2": 681, "virchow2": 632, "h-optimus-0": 1135, "h0-mini": 86, "gigapath": 1135},
    **{"kaiko-s8": 21.7, "kaiko-s16": 21.7, "kaiko-b8": 85.8, "kaiko-b16": 85.8, "ctranspath": 27.5},
}


@pytest.mark.parametrize("name", PUBLISHED_SIZES)
def test_architectures_have_their_published_size_and_width(name):
    spec = encoder(name)
    with torch.device("meta"):
        network = Pooled(untrained(spec.build), spec.build.pooling).eval()
        assert network(torch.empty(2, 3, 224, 224)).shape == (2, spec.width)
    assert sum(each.numel() for each in network.parameters()) / 1e6 == pytest.approx(
        PUBLISHED_SIZES[name], rel=0.005
    )


@pytest.mark.parametrize(
    "name", ["uni", "uni2", "virchow2", "h-optimus-0", "h0-mini", "gigapath", "kaiko-s16"]
)
def test_a_one_block_copy_loads_from_a_file_and_pools_as_published(tmp_path, name):
    checkpoint = encoder(name).build
    checkpoint = replace(checkpoint, arguments={**checkpoint.arguments, "depth": 1})
    network, pixels = untrained(checkpoint).eval(), torch.randn(1, 3, 224, 224)
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with torch.no_grad():
        tokens = network.forward_features(pixels)
        expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1) if name == "virchow2" else tokens[:, 0]
        assert torch.equal(checkpoint(EncoderRequest(tmp_path)).eval()(pixels), expected)


def test_ctranspath_loads_from_the_hubs_layout_and_from_the_published_one(tmp_path):
    spec = encoder("ctranspath")
    tensors = untrained(spec.build).state_dict()
    save_file(tensors, tmp_path / "model.safetensors")
    # In timm 0.5, a stage ended with the merging that now starts the next one, and buffers were saved.
    old = {
        re.sub(r"layers.(\d).downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", k): v
        for k, v in tensors.items()
    }
    old |= {
        "layers.0.blocks.0.attn.relative_position_index": torch.zeros(49, 49),
        "layers.0.blocks.1.attn_mask": torch.zeros(1),
    }
    torch.save({"model": old}, tmp_path / "ctranspath.pth")
    hub, published = (Engine(spec, tmp_path / name) for name in ("model.safetensors", "ctranspath.pth"))
    assert hub.identity == published.identity
    assert tensors["patch_embed.proj.3.weight"].shape == (24, 12, 3, 3)
    assert tensors["patch_embed.proj.6.weight"].shape == (96, 24, 1, 1)


def test_shufflenet_loads_torchvisions_layout(tmp_path):
    network = torchvision.models.shufflenet_v2_x1_0().eval()
    torch.save(network.state_dict(), tmp_path / "w.pth")
    network.fc = torch.nn.Identity()
    spec, tiles = encoder("shufflenet"), [tissue(512, 512)]
    with torch.no_grad():
        expected = network(by_torchvision(tiles, spec.preprocessing))
    assert cosines(Engine(spec, tmp_path / "w.pth").embed(tiles) * 1e6, expected * 1e6).min() > 0.999


@pytest.mark.parametrize(
    ("name", "family"), [("phikon", "ViT"), ("phikon-v2", "Dinov2"), ("midnight", "Dinov2")]
)
def test_transformers_models_load_from_a_folder(tmp_path, name, family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        hidden_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    network = getattr(transformers, f"{family}Model")(config).eval()
    network.save_pretrained(tmp_path)
    spec, tiles = replace(encoder(name), width=None), [tissue(224, 224)]
    with torch.no_grad():
        tokens = network(by_torchvision(tiles, spec.preprocessing)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight" else tokens[:, 0]
    assert cosines(Engine(spec, tmp_path).embed(tiles), expected).min() > 0.999


def test_conch_runs_offline_from_a_folder_and_only_with_consent(tmp_path, cli, titan):
    command = (
        "embed",
        write_svs(tmp_path / "s.svs"),
        "--encoder",
        "conch-v1.5",
        "--weights",
        titan,
        "--json",
    )
    refused = cli(*command)
    assert (refused.status, "--trust-remote-code" in refused.err) == (2, True)
    assert not (tmp_path / "ran").exists()
    assert cli(*command, "--trust-remote-code", "--workers", 0).json["slides"][0]["tiles"] == 4


def test_the_titan_stand_in_defeats_from_pretrained_as_the_real_code_does(titan, hub_cache):
    from transformers import AutoModel

    put_in_cache(titan, "MahmoodLab/TITAN", hub_cache)
    with pytest.raises((AttributeError, RuntimeError), match=r"all_tied_weights_keys|meta tensor"):
        AutoModel.from_pretrained("MahmoodLab/TITAN", trust_remote_code=True)


def test_conch_takes_its_weights_from_the_folder_or_else_from_the_cache(titan, hub_cache, tmp_path):
    def first_numbers(weights):
        return (
            encoder("conch-v1.5").build(EncoderRequest(weights))(torch.ones(1, 3, 448, 448))[0, :3].tolist()
        )

    with pytest.raises(InputError, match=r"hf auth login.*--weights FOLDER"):
        first_numbers(None)
    put_in_cache(published.write_titan(tmp_path / "downloaded"), "MahmoodLab/TITAN", hub_cache)
    own = titan / "conch_v1_5_pytorch_model.bin"
    torch.save({name: tensor + 5 for name, tensor in torch.load(own).items()}, own)
    assert first_numbers(titan) == first_numbers(own) == [20, 21, 22]
    assert first_numbers(None) == [0, 1, 2]
    own.unlink()
    with pytest.raises(InputError, match=f"lacks {own.name}"):
        first_numbers(titan)
    save_file({"other": torch.ones(1)}, titan / "model.safetensors")
    with pytest.raises(InputError, match="missing, such as scale"):
        first_numbers(titan)


@pytest.mark.parametrize(("stated", "arguments"), [(96, {}), (224, {"img_size": 96})])
def test_a_hub_model_is_built_for_the_size_that_its_config_states(tmp_path, hub_cache, stated, arguments):
    (folder := tmp_path / "model").mkdir()
    network = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=1, num_classes=0).eval()
    save_file(network.state_dict(), folder / "model.safetensors")
    facts = {"input_size": [3, stated, stated], "fixed_input_size": True, "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": {"depth": 1, **arguments}}
    (folder / "config.json").write_text(json.dumps({**config, "pretrained_cfg": facts}))
    put_in_cache(folder, "lab/model", hub_cache)
    spec, pixels = encoder("timm:hf-hub:lab/model"), torch.randn(1, 3, 96, 96)
    assert spec.preprocessing.input_px == 96
    assert torch.equal(spec.build(EncoderRequest()).eval()(pixels), network(pixels))


def test_a_set_with_the_earlier_wording_of_ctranspaths_licence_is_extended(tmp_path):
    spec = encoder("ctranspath")
    assert spec.licence == "GPL-3.0, non-commercial academic use"
    store, recipe = Project(tmp_path).store, Recipe(width=768, encoder=spec.name, licence="GPL-3.0")
    store.create("f", recipe).write("s", Bag(np.ones((1, 768))))
    assert "s" in store.create("f", replace(recipe, licence=spec.licence))


def test_weights_that_do_not_fit_or_hold_code_are_refused(tmp_path):
    spec, path = encoder("timm:resnet18.a1_in1k"), tmp_path / "w.pt"
    tensors = timm.create_model("resnet18").state_dict()
    for content, complaint in [
        ({key: value for key, value in tensors.items() if "layer3" not in key}, "missing, such as layer3"),
        ({**tensors, "layer3.2.conv1.weight": torch.ones(1)}, "no place"),
        ({**tensors, "conv1.weight": torch.ones(1)}, "size mismatch"),
        (torch.nn.Linear(1, 1), "not a checkpoint of plain tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=complaint):
            spec.build(EncoderRequest(path))


def test_a_local_copy_of_the_hubs_weights_is_the_same_encoder(tmp_path):
    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), tmp_path / "w.pt")
    build = encoder("timm:resnet18.a1_in1k").build
    assert weights_digest(build(EncoderRequest(tmp_path / "w.pt"))) == weights_digest(build(EncoderRequest()))


def test_a_gated_or_unreachable_model_says_what_to_do(monkeypatch):
    def refuse(*arguments, **options):
        raise LocalEntryNotFoundError("403 Forbidden")

    monkeypatch.setattr(weights, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"huggingface.co/MahmoodLab/UNI .*hf auth login.*--weights"):
        Engine(encoder("uni"))


def test_a_misspelt_timm_name_gets_a_hint():
    with pytest.raises(InputError, match=r"Did you mean resnet18\.a1_in1k"):
        encoder("timm:resnet18.a1_in1")


@pytest.mark.parametrize("name", ["resnet18", "resnext26ts", "resnet26d"])
def test_fusion_changes_no_output(name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, zero_init_last=False).eval()
    pixels = torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    fused = fuse_convolutions(network)
    assert any(isinstance(layer, FusedConvolution) for layer in fused.modules())
    with torch.no_grad():
        torch.testing.assert_close(fused(pixels), network(pixels), atol=1e-4, rtol=1e-3)


def test_an_encoder_that_bfloat16_spoils_runs_in_float32():
    engine = Engine(toy_encoder(after=lambda pixels, vectors: torch.sin(1000 * vectors.float())))
    assert engine.precision == "float32"


def test_out_of_memory_halves_the_batch():
    def small_gpu(pixels, vectors):
        if len(pixels) > 3:
            raise torch.OutOfMemoryError
        return vectors

    tiles = [tissue(64, 64, seed) for seed in range(16)]
    engine = Engine(toy_encoder(after=small_gpu), batch=16, precision="float32")
    np.testing.assert_allclose(
        engine.embed(tiles), Engine(toy_encoder(), precision="float32").embed(tiles), rtol=1e-4
    )
    assert engine.batch == 2


def test_the_probe_image_never_changes():
    assert int(probe_image().astype(np.int64).cumsum().sum()) == 3_358_851_605_651
