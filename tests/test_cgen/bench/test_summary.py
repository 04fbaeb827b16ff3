from cgen.bench.report import summary
from cgen.bench.sides import Outcome
from cgen.bench.workload import WARM_UP


def test_a_share_stands_beside_the_count_that_it_was_taken_from():
    def request(answers, text):
        ours = Outcome(calls=[{"name": "ring_bell", "arguments": {}}], seconds=1, num_passes=1)
        theirs = Outcome(text=text, dialect="hermes", seconds=2, num_passes=1)
        return summary.judge(WARM_UP.model_copy(update={"answers": answers}), {"cgen": ours, "regex": theirs})

    key, rings = [{"ring_bell": {}}], '<tool_call>{"name": "ring_bell"}</tool_call>'
    figures = summary.summarize([request(key, rings), request(key, "No."), request(None, rings), request(None, rings)])
    row = summary.overview(figures)[1]
    assert (row["Requests"], row["Valid"], row["Right"]) == ("4", "75% (30% to 95%)", "50% (9% to 91%) of 2")
    expected = ": valid calls 4 against 3, of 4; right calls 2 against 1, of 2; 2.00 times as fast."
    assert summary.verdict(figures).endswith(expected)
