"""A rule for import-linter, which `pyproject.toml` switches on."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name begins with `_` may be imported only from inside its own package."""

    def check(self, graph, verbose):
        offences = []
        for module in sorted(graph.modules):
            package, _, name = module.rpartition(".")
            if package.startswith("runner") and name.startswith("_"):
                for importer in graph.find_modules_that_directly_import(module):
                    if package not in (importer, importer.rpartition(".")[0]):
                        offences.append(f"{importer} imports {module}")
        return ContractCheck(kept=not offences, metadata={"offences": offences})

    def render_broken_contract(self, check):
        for offence in check.metadata["offences"]:
            output.print_error(offence)
