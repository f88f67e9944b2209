from pathlib import Path

import pytest
from support.fuzzing import finds_nothing


@pytest.mark.slow
def test_no_ciphertext_crashes_the_checks(tmp_path):
    fuzzer = Path(__file__).parents[1] / "fuzz" / "fuzz_ciphertext.py"
    finds_nothing(fuzzer, tmp_path, 5000, "-max_len=64", "-len_control=0")
