import pytest

from bench.data.large_cases import CASES, long_argument


def count_words(text):
    return len(text.split())


@pytest.mark.parametrize("case", CASES)
def test_the_cached_request_differs_only_in_its_question(case):
    cold, cached = CASES[case](20, count_words, 0)
    assert (cold.tools, cold.messages[:-1]) == (cached.tools, cached.messages[:-1])
    assert cold.messages[-1] != cached.messages[-1] and cold.answers != cached.answers


def test_the_argument_to_copy_has_its_size_and_stands_in_the_prompt():
    task, _ = long_argument(1000, count_words, 0)
    (note,) = task.answers[0]["save_note"]["text"]
    assert count_words(note) == 1000 and note in task.messages[0]["content"]
