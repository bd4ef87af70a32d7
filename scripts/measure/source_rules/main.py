"""The command line."""

from pathlib import Path

from common.setup import build_qshield, parser_with_binary

from . import corpus, sample, score
from .labels import digest_of, read_labels


def main() -> None:
    parser = parser_with_binary("Score `qshield scan files` on labelled sources.")
    parser.add_argument("--set", help="the packages to score on (required)")
    parser.add_argument("--show", action="store_true", help="list each false hit and each miss")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("sample", help="print a set's files to label").add_argument("set")
    arguments = parser.parse_args()
    # Not required=True, which would demand the option of `sample` too.
    if arguments.set is None:
        parser.error("the following arguments are required: --set")
    folder = corpus.fetch(arguments.set)
    if arguments.command == "sample":
        for file in sample.draw(arguments.set):
            print(file.relative_to(folder), digest_of(file), sep="\t")
        return
    labels = read_labels(arguments.set, folder)
    binary: Path = arguments.binary or build_qshield()
    reported = score.scan(binary, folder, labels)
    if arguments.show:
        score.print_disagreements(labels, reported)
    score.print_table(labels, reported)
