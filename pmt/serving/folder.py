"""An export's folder: the fields of its manifest, and what they say about it."""

from pmt.files import PathLike, location_of, schema, tree
from pmt.files.manifest import Description, FolderFormat, Link, Summary, TableDescription

_SIZE = int, {"symbol": str, "times": int, "plus": int, "min": int, "max": (int, schema.NULL)}
_SIGNATURE = {
    "positional": [str],
    "defaults": dict,
    "constants": dict,
    "inputs": [
        {"name": str, "dtype": str, "shape": [_SIZE], "example?": [int], "multiplied?": bool}
    ],
    "conditions?": [list],
    "output": object,
    "outputs?": [{"dtype": str, "shape": [(int, schema.NULL)]}],
    "squeezed?": [{"output": int, "rank": int, "dims": [int]}],
}
_TABLE = {
    **dict.fromkeys(["rows", "dim", "first_key", "stored_rows", "removed_rows?", "bytes"], int),
    "dtype": str,
    "lazy": bool,
    "init?": (schema.NULL, dict),
    "files": [str],
    "max_error": schema.NUMBER,
}
_FIELDS = {
    "data?": str,
    "base?": schema.BASE,
    "mark?": str,
    "target": str,
    "torch": str,
    "signature": _SIGNATURE,
    "arrays": [{"file": str, "dtype": str, "shape": [int]}],
    "tables": {str: _TABLE},
    "quantize": (schema.NULL, "int8", "int4"),
    "max_error": schema.NUMBER,
    "files": schema.FILES,
}

FORMAT = FolderFormat("export", version=3, writer="export", fields=_FIELDS, fixed_names=True)


def is_export(path: PathLike) -> bool:
    """Whether a folder or URL holds an export. `describe` tells whether it is intact.

    Raises:
        pmt.CheckpointError: The bucket cannot be reached.

    Example:
        >>> pmt.serving.is_export("nothing-here")
        False
    """
    return location_of(path).has(FORMAT.manifest)


def checksum(path: PathLike) -> str:
    """The checksum of the export at a folder or URL, as `Version.checksum` has it.

    It reads only the manifest, so it is a cheap way to notice that an export has been replaced.

    Raises:
        pmt.CheckpointError: The export is missing, or its manifest is damaged.

    Example:
        >>> report = pmt.export(pmt.Embedding(100, 8), (torch.tensor([1, 2]),), "export")
        >>> pmt.serving.checksum("export") == pmt.load_exported("export").version.checksum
        True
    """
    return FORMAT.read_committed(location_of(path))["checksum"]


def describe(path: PathLike) -> Description:
    """Verify every byte of the export at a folder or URL, and of its bases, and say what it holds.

    Raises:
        pmt.CheckpointError: The export or a base is missing or damaged.

    Example:
        >>> report = pmt.export(pmt.Embedding(100, 8), (torch.tensor([1, 2]),), "export")
        >>> pmt.serving.describe("export").tables[0].stored_rows
        100
    """
    return FORMAT.describe(location_of(path), _summarize)


def _summarize(links: list[Link]) -> Summary:
    _, manifest = links[-1]
    tables = [
        TableDescription(name, *(entry[field] for field in TableDescription._fields[1:]))
        for name, entry in manifest["tables"].items()
    ]
    details = {
        "target": manifest["target"],
        "inputs": ", ".join(entry["name"] for entry in manifest["signature"]["inputs"]),
        "quantize": manifest["quantize"] or "none",
    }
    if manifest["quantize"]:
        details["largest error"] = f"{manifest['max_error']:.3g}"
    if len(links) > 1:
        details["base"] = str(links[-2][0])
        removed = sum(entry["removed_rows"] for entry in manifest["tables"].values())
        details["removed rows"] = f"{removed:,}"
    return tables, details, tree.decode(manifest["extra"])
