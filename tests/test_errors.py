import ast
import inspect
import pickle
import re
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import snugfit
from snugfit.errors import python_hint


def test_a_traceback_gives_the_python_form_of_a_flag_and_following_it_works():
    frame = pd.DataFrame({"x": [1, 2, 3, 4], "y": [0, 1, None, 1]})
    with pytest.raises(snugfit.InputError) as refusal:
        snugfit.Ridge().fit(snugfit.Dataset(frame, target="y"))
    shown = "".join(traceback.format_exception_only(pickle.loads(pickle.dumps(refusal.value))))
    (name,) = re.findall(r"is the argument (\w+) of snugfit.Dataset", shown)
    assert "Python" not in str(refusal.value), "which is what the command prints"
    assert snugfit.Ridge().fit(snugfit.Dataset(frame, target="y", **{name: True})).report_.rows == 3


def test_a_flag_that_turns_something_off_is_false():
    assert "argument quotes=False of" in python_hint("Pass --no-quotes.")


def test_a_cell_or_a_command_is_not_taken_for_a_flag():
    assert not python_hint('"--none--" is no number. Run `snugfit cache --clear`.')


def test_each_flag_in_a_message_is_an_argument_where_the_hint_says():
    owners = {"snugfit.Dataset": snugfit.Dataset, "snugfit.export": snugfit.export}
    source, named = Path(snugfit.__file__).parent, set()
    for package in ("data", "exporting", "linear"):
        for path in (source / package).rglob("*.py"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    named.update(
                        re.findall(r"argument (\w+)\S* of (.*)\.", python_hint(node.value))
                    )
    assert len(named) > 10
    assert not [
        each for each in named if each[0] not in inspect.signature(owners[each[1]]).parameters
    ]


@pytest.mark.parametrize(
    "y", [["a", "b", np.nan], ["a", "b", None], ["a", "b", pd.NA], ["a", "b", 1], [0, 1, None]]
)
def test_a_label_unlike_the_others_is_named_by_its_row(y):
    with pytest.raises(snugfit.InputError, match=r"y, row 2: .*drop the row"):
        snugfit.LogisticRegression().fit([[0], [1], [2]], np.array(y, object))


def test_a_score_warns_of_labels_in_another_case_and_not_of_an_unseen_class():
    X = [[0], [1], [8], [9]]
    model = snugfit.LogisticRegression().fit(X, ["No", "No", "Yes", "Yes"])
    assert model.score(X, pd.Series(["No", "No", "Yes", "Maybe"])) == 0.75
    with pytest.warns(UserWarning, match="'yes ', which does not count as the class 'Yes'"):
        assert model.score(X, pd.Series(["No", "No", "Yes", "yes "])) == 0.75
