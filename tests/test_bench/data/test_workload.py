import json

from bench.data import workload


def test_skipped_requests_are_held_out_whatever_the_splits():
    def questions(tasks):
        return [json.dumps(task.messages) for task in tasks]

    tuning, rest = workload.from_bfcl(workload.CALL_SPLITS)[:30], workload.from_bfcl(workload.CALL_SPLITS, skip=10)
    assert {task.id.rpartition("_")[0] for task in tuning[:3]} == set(workload.CALL_SPLITS)
    assert len(set(questions(tuning + rest))) == len(tuning + rest)
    assert set(questions(workload.from_bfcl(["multiple"], skip=10))) <= set(questions(rest))
    assert workload.from_bfcl(workload.CALL_SPLITS, seed=1)[:30] != tuning
