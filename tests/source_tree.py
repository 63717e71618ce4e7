"""Checks of a source tree's structure. Each returns what it finds wrong, so empty means good."""

import ast
import graphlib
import re
from collections import defaultdict

KERNELS = "pmt_kernels", "pmt_triton"
# A package may import from its own line and from those above it.
LAYERS = [
    ["pmt_kernels"],
    ["pmt_triton"],
    ["pmt.errors"],
    ["pmt.atomic", "pmt.background", "pmt.internals", "pmt.pauses", "pmt.progress"],
    ["pmt.store"],
    ["pmt.files", "pmt.hashing"],
    ["pmt.tensor", "pmt.trainers"],
    ["pmt.nn", "pmt.optim"],
    ["pmt.snapshot", "pmt.capture"],
    ["pmt.checkpoint", "pmt.serving", "pmt.interop"],
    ["pmt.exporter"],
    ["pmt"],
    ["pmt.ctr", "pmt.server", "pmt.cli", "pmt.__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
FRAME_READERS = {
    *("sys._getframe", "sys._current_frames", "inspect.currentframe", "inspect.stack"),
    *("inspect.getouterframes", "inspect.trace", "traceback.extract_stack"),
    *("traceback.format_stack", "traceback.walk_stack"),
}
FRAME_FIELDS = {"f_back", "f_code", "f_locals", "f_globals", "tb_frame"}


def within(name, *packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


class Module:
    """One parsed file."""

    def __init__(self, path, folder):
        parts = path.relative_to(folder).with_suffix("").parts
        self.name = ".".join(parts).removesuffix(".__init__")
        self.nodes = list(ast.walk(ast.parse(path.read_text())))
        self.imports = set()  # the full names of all that it imports, also within functions
        self._bound = {}  # the full name behind each name that an import binds
        for node in self.nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.imports.add(alias.name)
                    top = alias.name.partition(".")[0]
                    self._bound[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom):
                package = parts[: -node.level] if node.level else ()
                for alias in node.names:
                    full = ".".join(filter(None, (*package, node.module, alias.name)))
                    self.imports.add(full)
                    self._bound[alias.asname or alias.name] = full
        self.attributes = set(filter(None, map(self._attribute, self.nodes)))
        self.uses = self.imports | self.attributes

    def full_name(self, node):
        """Such as "torch.nn.Module" for `nn.Module`. It starts with "?" if it is not imported."""
        if isinstance(node, ast.Name):
            return self._bound.get(node.id, f"?{node.id}")
        return self._attribute(node) or "?"

    def _attribute(self, node):
        match node:
            case ast.Attribute(owner, name):
                return f"{self.full_name(owner)}.{name}"
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                return f"{self.full_name(owner)}.{name}"
        return None

    def exported(self):
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Name("__all__")], names):
                    return ast.literal_eval(names)
        return []


class Tree:
    """The product's modules in a checkout, by name."""

    def __init__(self, root):
        self.root = root
        packages = [root / "pmt", *(root / "kernels" / name for name in KERNELS)]
        found = [Module(path, each.parent) for each in packages for path in each.rglob("*.py")]
        self.modules = {module.name: module for module in found}

    def __iter__(self):
        return iter(self.modules.values())

    def imported_by(self, module):
        """The modules of this tree that one of them imports."""
        found = set()
        for name in module.imports:
            while name and name not in self.modules:
                name = name.rpartition(".")[0]
            found.add(name)
        return found - {"", module.name}


def layer_of(name):
    return ".".join(name.split(".")[: 2 if within(name, "pmt") else 1])


def unlisted_packages(tree):
    return {layer_of(module.name) for module in tree} - HEIGHTS.keys()


def upward_imports(tree):
    heights = {name: HEIGHTS.get(layer_of(name)) for name in tree.modules}
    pairs = [(module.name, name) for module in tree for name in tree.imported_by(module)]
    return {
        (a, b) for a, b in pairs if None not in (heights[a], heights[b]) and heights[b] > heights[a]
    }


def import_circle(tree):
    try:
        graphlib.TopologicalSorter({each.name: tree.imported_by(each) for each in tree}).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def private_torch_names(tree):
    """A name is torch's if it comes from an import of torch, or if `pmt.internals` reads it."""

    def private_attributes(module):
        pairs = [name.rpartition(".")[::2] for name in module.attributes]
        exempt = "?self", "pmt.tensor.handlers.aten"  # handlers name the ops that they implement
        return {name for owner, name in pairs if is_private(name) and owner not in exempt}

    inside = [module for module in tree if within(module.name, "pmt.internals")]
    known, found = {name for module in inside for name in private_attributes(module)}, set()
    for module in set(tree) - set(inside):
        from_torch = [name for name in module.uses if within(name, "torch")]
        names = {name for name in from_torch if any(map(is_private, name.split(".")))}
        if within(module.name, "pmt"):
            names |= private_attributes(module) & known
        found |= {(module.name, name) for name in names}
    return found


def torch_in_cpu_kernels(tree):
    kernels = [module for module in tree if within(module.name, "pmt_kernels")]
    return {each.name for each in kernels if any(within(name, "torch") for name in each.imports)}


def mocks(tree):
    return {each.name for each in tree if any(within(x, "unittest", "mock") for x in each.imports)}


def frame_reading(tree):
    uses = [(module.name, name) for module in tree for name in module.uses]
    return {(m, x) for m, x in uses if x in FRAME_READERS or x.rpartition(".")[2] in FRAME_FIELDS}


def classes_of_one_name(tree):
    homes = defaultdict(list)
    for module in tree:
        for node in module.nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module.name)
    return {name: modules for name, modules in homes.items() if len(modules) > 1}


def checks_for_sharded(tree):
    found = set()
    for module in tree:
        for node in () if within(module.name, "pmt.store.sharded") else module.nodes:
            match node:
                case ast.Call(ast.Name("isinstance" | "issubclass"), [_, kinds]) | ast.MatchClass(
                    kinds
                ):
                    names = {module.full_name(each).rpartition(".")[2] for each in ast.walk(kinds)}
                    if names & {"Sharded", "ShardedTable"}:
                        found.add(module.name)
    return found


def private_api_in_commands(tree):
    """The commands and the examples use only what any user's program may use.

    Public names are those in the `__all__` of the modules that docs/api.md starts by naming. An
    attribute with an underscore is private, unless the same file uses it on `self`.
    """
    introduction = (tree.root / "docs/api.md").read_text().partition("\n## ")[0]
    modules = set(re.findall(r"`(pmt[.\w]*)`", introduction)) & tree.modules.keys()
    public = [f"{module}.{name}" for module in modules for name in tree.modules[module].exported()]
    public = [name for name in public if name not in modules]
    commands = "pmt.ctr", "pmt.server", "pmt.cli", "pmt.__main__"
    examples = [Module(path, tree.root) for path in tree.root.glob("examples/*.py")]
    found = set()
    for module in [*examples, *(each for each in tree if within(each.name, *commands))]:
        allowed = [*public, "pmt.__version__", *(() if module in examples else commands)]
        names = {name for name in module.uses - modules if within(name, "pmt", *KERNELS)}
        names = {name for name in names if not within(name, *allowed)}
        pairs = [name.rpartition(".")[::2] for name in module.attributes]
        own = {"_asdict", "_replace", "__init__", "__version__"}  # Python's own public names
        own |= {name for owner, name in pairs if owner == "?self"}
        names |= {name for _, name in pairs if name.startswith("_")} - own
        found |= {(module.name, name) for name in names}
    return found
