"""A short run of each fuzzer, and the seeds with which longer runs have found a fault."""

import random

import pytest

from tests.fuzzing import TARGETS

COUNTS = {"libsvm": 1000, "cells": 500, "tables": 10, "stores": 20}
FOUND = {"stores": [106, 150, 424, 595, 2591, 8380]}


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_read_rightly_or_refused(tmp_path, name):
    for seed in (*range(COUNTS[name]), *FOUND.get(name, ())):
        TARGETS[name](random.Random(seed), tmp_path)
