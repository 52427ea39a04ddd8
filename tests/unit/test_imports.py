"""The package's modules import each other in one direction only."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_cycle_even_under_type_checking():
    graph = grimp.build_graph("gradwire", cache_dir=None)
    # An import of the compiled `gradwire._core` is listed as one of the package itself.
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {"gradwire"}
        for module in graph.modules
    }
    assert len([*TopologicalSorter(imports).static_order()]) == len(imports) > 100
