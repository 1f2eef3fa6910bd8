import pytest


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_are_read_or_refused_with_a_sentence(tmp_path):
    pytest.importorskip("tfrecord")
    from fuzz_parsers import fuzz

    accepted, refused = fuzz(tmp_path, seed=1, trials=range(480))
    assert accepted > 50 and refused > 200
