import datetime
import json
from decimal import Decimal

import numpy as np
from numpy.testing import assert_array_equal

from stretchmap_worker.datasets.arrow import pa
from tests.datasets.files import codes, parquet, points, refused, whole


def test_columns_of_every_kind(upload):
    columns = {
        "half": np.array([0.5, 1.5], np.float16),
        "price": [Decimal("1.25"), Decimal("2.50")],
        "token": np.array([3, 4], np.int32),
        "mask": [True, False],
        "kind": pa.array(["cat", "dog"]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 1)] * 2,
        "sample": [10, 20],
    }
    dataset = upload(parquet(columns, {"pandas": json.dumps({"index_columns": ["sample"]})}, row_group_size=1))
    assert points(dataset, labels="kind").tolist() == [[0.5, 1.25, 3, 1], [1.5, 2.5, 4, 0]]
    assert "'day' (not numbers); 'sample' (an index)" in dataset.notices[0].message
    assert dataset.labels("kind").tolist() == ["cat", "dog"]
    assert_array_equal(whole(dataset.array("token")), columns["token"], strict=True)


def test_nulls_are_nan_with_a_warning(upload):
    dataset = upload(parquet({"a": [1, 2, None], "b": [True, None, False]}, row_group_size=2))
    assert_array_equal(points(dataset), [[1, 1], [2, np.nan], [np.nan, 0]])
    assert codes(dataset.notices) == ["assumed_columns", "missing_values"]
    assert "row 3, column 'a'" in dataset.notices[1].message


def test_columns_that_hold_lists_are_arrays(upload):
    cube = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    columns = {
        "nested": cube.tolist(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
        "ids": [[1, 2**60 + 1], [3, 4]],
        "ragged": [[1], [2, 3]],
        "y": [0, 1],
    }
    dataset = upload(parquet(columns, row_group_size=1))
    assert_array_equal(points(dataset, "nested", labels="y"), cube)
    assert_array_equal(points(dataset, "tensor"), cube, strict=True)
    assert whole(dataset.array("ids")).tolist() == columns["ids"]
    with refused("invalid_dataset", "different lengths"):
        points(dataset, "ragged")


def test_a_table_without_rows(upload):
    with refused("invalid_dataset", "no rows"):
        upload(parquet({"a": pa.array([], pa.float32())}))
