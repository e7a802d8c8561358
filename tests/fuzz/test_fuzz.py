"""The fuzzer's first cases, so that it and the readers keep working."""

from collections import Counter

from fuzz.fuzz import run_case, workplace


def test_damaged_files_are_read_or_refused(tmp_path):
    path = workplace(tmp_path)
    results = [run_case(number, path) for number in range(1400)]
    assert [details for _, _, details in results if details] == []
    counts = Counter(outcome for _, outcome, _ in results)
    assert min(counts["read"], counts["refused"]) > 100
