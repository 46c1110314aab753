"""Removes statements from a failing program for as long as it fails in the same way."""

import dataclasses
import re

from generator.compare import Verdict, compare
from generator.programs import Program


def symptom(program: Program, target: str) -> list[str]:
    """Without numbers. The emulator takes part, to reject programs that read undefined tiles."""
    targets = [target] if target.startswith("emulator") else [target, "emulator:sm_80"]
    return [
        f"{outcome.target} {re.sub(r'[0-9]+', '', outcome.message)[:40]}"
        for outcome in compare(program, targets)
        if outcome.verdict in (Verdict.FAILED, Verdict.REFUSED)
    ]


def indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def shrink(program: Program, target: str) -> Program:
    wanted = symptom(program, target)
    lines = program.source.splitlines(keepends=True)
    for first in reversed(range(len(lines))):
        if indent(lines[first]) < 8:
            break
        end = first + 1
        while end < len(lines) and indent(lines[end]) > indent(lines[first]):
            end += 1
        shorter = lines[:first] + lines[end:]
        candidate = dataclasses.replace(program, source="".join(shorter))
        if symptom(candidate, target) == wanted:
            program, lines = candidate, shorter
    return program
