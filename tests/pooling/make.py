"""Compute expected.json.gz with sentence-transformers, which the project does not depend on.

python -m tests.pooling.make
"""

import gzip
import json
import tempfile
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.pooling.cases import EMBEDDERS, QUERIES, RERANKERS, TEXTS, config_of, write_case

expected = {}
for case in [*EMBEDDERS, *RERANKERS]:
    kind = AutoModel if case in EMBEDDERS else AutoModelForSequenceClassification
    tensors = kind.from_config(AutoConfig.for_model(**config_of(case))).state_dict()
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_case(case, Path(folder), shapes)
        if case in EMBEDDERS:
            rows = SentenceTransformer(folder).encode(TEXTS).tolist()
        else:
            model = CrossEncoder(folder)
            rows = [model.predict([(query, text) for text in TEXTS]).tolist() for query in QUERIES]
    expected[case] = {"shapes": shapes, "rows": [[round(x, 6) for x in row] for row in rows]}
content = gzip.compress(json.dumps(expected).encode(), mtime=0)
Path(__file__).with_name("expected.json.gz").write_bytes(content)
