"""Reads annotations: QuPath's GeoJSON, and the XML of ASAP and of Aperio ImageScope."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely.affinity import scale, translate
from shapely.geometry import shape

from histovault.plugin import InputError

MAX_FILE_BYTES = 256 << 20
MAX_COORDINATE_PX = 1e9
ASAP_AREAS = ("polygon", "spline", "rectangle")
# HALO writes ImageScope's format with these names in place of the numbers.
APERIO_SHAPES = {"0": "polygon", "1": "rectangle", "2": "ellipse"}
# What a file of another structure makes the readers below raise.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    ElementTree.ParseError,
    shapely.errors.ShapelyError,
)


@dataclass(frozen=True)
class Outline:
    """One annotation.

    Attributes:
        names: Its class and that class's parents, in lower case.
        area: What it encloses, in level-0 pixels. It is empty for a point, a line or a ruler.
    """

    names: tuple[str, ...]
    area: shapely.Geometry


def read_outlines(file: Path, origin_px: tuple[int, int]) -> list[Outline]:
    """Every annotation in a file. QuPath counts from `origin_px`, the corner of the scanned area."""
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is over {MAX_FILE_BYTES >> 20} MB. Export the regions without the cells.")
    is_xml = file.suffix == ".xml"
    try:
        with np.errstate(all="ignore"):
            if is_xml:
                parser = ElementTree.XMLParser(target=_TreeWithoutDoctype())
                return list(_from_xml(ElementTree.fromstring(file.read_bytes(), parser)))
            return list(_from_geojson(json.loads(file.read_bytes()), origin_px))
    except MALFORMED as error:
        kind = "the XML of ASAP or ImageScope" if is_xml else "GeoJSON"
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip()
        raise InputError(f"{file} is not {kind} ({cause[:200]}). Export the annotations again.") from None


def class_names(*labels: str) -> tuple[str, ...]:
    """The parts of a class, such as `tumor` and `positive` of `Tumor: Positive`."""
    return tuple(name for label in labels for part in label.split(":") if (name := part.strip().casefold()))


def _from_geojson(item: Any, origin_px: tuple[int, int]) -> Iterator[Outline]:
    if isinstance(item, list) or "features" in item:
        for feature in item if isinstance(item, list) else item["features"]:
            yield from _from_geojson(feature, origin_px)
        return
    properties = item.get("properties") or {}
    label = properties.get("classification") or properties.get("classifications") or ""
    if isinstance(label, dict):
        label = label.get("names") or label.get("name") or ""
    names = class_names(*map(str, label if isinstance(label, list) else [label]))
    geometry = item.get("geometry", item)
    # QuPath's root object stands for the image, and only holds the others.
    if properties.get("objectType") != "root":
        drawn = shapely.Polygon() if geometry is None else shape(geometry)
        yield Outline(names, translate(_area(drawn), *origin_px))
    yield from _from_geojson(properties.get("childObjects") or [], origin_px)


class _TreeWithoutDoctype(ElementTree.TreeBuilder):
    """Entities, which can name files or grow without end, are declared in a DOCTYPE."""

    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ValueError("it has a DOCTYPE")


def _from_xml(root: ElementTree.Element) -> Iterator[Outline]:
    readers = {"ASAP_Annotations": _from_asap, "Annotations": _from_aperio}
    if root.tag not in readers:
        raise ValueError(f"it starts with <{root.tag}>")
    return readers[root.tag](root)


def _from_asap(root: ElementTree.Element) -> Iterator[Outline]:
    parents = {group.get("Name"): group.get("PartOfGroup", "None") for group in root.iter("Group")}
    for annotation in root.iter("Annotation"):
        groups, group = [], annotation.get("PartOfGroup", "None")
        while group != "None" and group not in groups:
            groups.append(group)
            group = parents.get(group, "None")
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        encloses = annotation.get("Type", "polygon").casefold() in ASAP_AREAS
        yield Outline(class_names(*reversed(groups)), _polygon(_points(corners) if encloses else []))


def _from_aperio(root: ElementTree.Element) -> Iterator[Outline]:
    if len(root) and root.find("Annotation/Regions") is None:
        raise ValueError("it has no <Annotation> with <Regions>")
    for layer in root.findall("Annotation"):
        regions = [(region, _aperio_area(region)) for region in layer.iter("Region")]
        # A negative region is a hole in the regions of its own layer.
        holes = shapely.union_all([area for region, area in regions if region.get("NegativeROA") == "1"])
        drawn = [(region, area) for region, area in regions if region.get("NegativeROA") != "1"]
        labels = [each.get("Name", "") for each in (layer, *layer.findall("Attributes/Attribute"))]
        for region, area in drawn:
            yield Outline(class_names(*labels, region.get("Text", "")), area.difference(holes))
        if regions and not drawn:
            yield Outline(("negative*",), holes)


def _aperio_area(region: ElementTree.Element) -> shapely.Geometry:
    kind, points = region.get("Type", "0"), _points(region.findall("Vertices/*"))
    kind = APERIO_SHAPES.get(kind, kind.casefold())
    if kind == "ellipse" and points:
        left, top, right, bottom = shapely.MultiPoint(points).bounds
        oval = scale(shapely.Point(0, 0).buffer(0.5), right - left, bottom - top, origin=(0, 0))
        return _area(translate(oval, (left + right) / 2, (top + bottom) / 2))
    if kind == "rectangle" and len(points) == 2:
        return _area(shapely.MultiPoint(points).envelope)
    return _polygon(points if kind in ("polygon", "rectangle") else [])


def _points(corners: list[ElementTree.Element]) -> list[list[float]]:
    # Both programs write the decimal comma of the machine that they run on.
    points = [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]
    _check_coordinates(points)
    return points


def _polygon(points: list[list[float]]) -> shapely.Geometry:
    return _area(shapely.Polygon(points if len(points) >= 3 else None))


def _area(drawn: shapely.Geometry) -> shapely.Geometry:
    """The parts of a shape that enclose something, made valid."""
    _check_coordinates(shapely.get_coordinates(drawn))
    if drawn.geom_type in ("MultiPolygon", "GeometryCollection"):
        return shapely.union_all([_area(part) for part in shapely.get_parts(drawn)])
    if not isinstance(drawn, shapely.Polygon) or drawn.is_empty:
        return shapely.Polygon()
    # An empty hole crashes GEOS.
    polygon = shapely.Polygon(drawn.exterior, [hole for hole in drawn.interiors if not hole.is_empty])
    return polygon if polygon.is_valid else _area(shapely.make_valid(polygon))


def _check_coordinates(points: Any) -> None:
    if not (np.abs(points) < MAX_COORDINATE_PX).all():
        raise ValueError("a coordinate is not a number of pixels")
