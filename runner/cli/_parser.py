"""The commands and their flags."""

import argparse
from importlib import metadata


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "runner", description="Check, train and run experiments that INI files describe."
    )
    parser.add_argument("--version", action="version", version=metadata.version("runner"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation would stop working once a later flag began the same way.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_common(added)
        return added

    check = command("check", "Find the mistakes in experiments, without training.")
    check.add_argument("ini", nargs="+", metavar="INI", help="experiment files")
    check.add_argument("--json", metavar="FILE", help="write the diagnostics here; - is stdout")

    train = command("train", "Check an experiment, train it, and score its test sets.")
    train.add_argument("ini", metavar="INI", help="an experiment file, or a run folder to resume")
    train.add_argument("--json", metavar="FILE", help="write the test scores here; - is stdout")
    train.add_argument("-i", "--init", action="store_true", help="write the run folder and stop")
    earlier = train.add_mutually_exclusive_group()
    earlier.add_argument(
        "-f", "--overwrite", action="store_true", help="move an earlier run to previous/N/"
    )
    earlier.add_argument("--resume", action="store_true", help="continue the run, or start it")
    train.add_argument(
        "--allow-changes", action="store_true", help="resume although the INI or data has changed"
    )

    run = command("run", "Run a trained model on standard input, on files, or on a data INI.")
    run.add_argument("model", metavar="DIR|INI", help="a run folder, or its experiment file")
    run.add_argument("data", nargs="?", metavar="DATA_INI", help="datasets to run on and score")
    run.add_argument("--json", metavar="FILE", help="write DATA_INI's scores here; - is stdout")
    run.add_argument("-g", "--grid", action="store_true", help="run this SGE task's share of it")
    for flag, meaning in (
        ("--input", "read a series; - is stdin"),
        ("--output", "write a series; - is stdout"),
    ):
        run.add_argument(
            flag,
            action="append",
            default=[],
            type=_series_path,
            metavar="SERIES=PATH",
            help=meaning,
        )
    run.add_argument(
        "--checkpoint",
        action="append",
        default=[],
        metavar="PATH",
        help="weights to use in place of the best; several make an ensemble",
    )
    run.add_argument(
        "--int8", action="store_true", help="compute linear layers in 8 bits; faster on a CPU"
    )
    mode = run.add_mutually_exclusive_group()
    mode.add_argument(
        "--n-best", type=int, metavar="N", help="give N lines an input: its number, score, output"
    )
    mode.add_argument("--score", metavar="PATH", help="give the log-probability of these targets")
    return parser


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-s",
        "--set",
        action="append",
        default=[],
        metavar="SECTION.KEY=VALUE",
        help="override a value, written as in the INI",
    )
    parser.add_argument(
        "-v", "--var", action="append", default=[], metavar="NAME=VALUE", help="set a variable"
    )
    parser.add_argument(
        "--variant", action="append", default=[], metavar="NAME", help="apply key[NAME]= lines"
    )
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    parser.add_argument("--traceback", action="store_true", help="show an error's full traceback")


def _series_path(text: str) -> tuple[str, str]:
    series, _, path = text.partition("=")
    if not series or not path:
        raise argparse.ArgumentTypeError(f"expected SERIES=PATH, not {text!r}")
    return series, path
