import subprocess
import sys

PROGRAM = """
import sys
from collections import Counter

if sys.argv[1] == "hooked":
    import mtplxd

reads = Counter()
sys.addaudithook(lambda event, args: event == "open" and reads.update([str(args[0])]))
import transformers.models

print(*(count for path, count in reads.items() if path.endswith("/modeling_bert.py")))
print(sorted(transformers.__all__), sorted(transformers.models.__all__))
"""


def test_transformers_reads_its_models_once_and_offers_the_same_names():
    (reads, names), (_, stock_names) = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, way], text=True).splitlines()
        for way in ("hooked", "stock")
    )
    assert reads == "1"
    assert names == stock_names
    assert "BertConfig" in names
