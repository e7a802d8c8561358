"""What skl2onnx and onnxmltools write, beside ONNX Runtime."""

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import pandas as pd
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import tynx

pytestmark = pytest.mark.filterwarnings("ignore")

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((300, 6)).astype(np.float32)
X[:, 5] = RANDOM.integers(0, 7, len(X))
HOLED = np.where(RANDOM.random(X.shape) < 0.15, np.nan, X).astype(np.float32)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + np.isin(X[:, 5], [1, 4, 6]) + np.isnan(HOLED[:, 3])
CLASSES = np.digitize(SIGNAL, [0, 1, 2])
LABELS = {
    "binary": (SIGNAL > 1) * 7 + 2,
    "classes": CLASSES,
    "binary-strings": np.where(SIGNAL > 1, "yes", "no"),
    "strings": np.array(["été", "b", "a", "d"])[CLASSES],
}
FEW = {"n_estimators": 9, "random_state": 0}


def assert_as_in_onnx_runtime(model, feed):
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for rows in (slice(None), slice(1), slice(11, 30)):
        given = {name: x if isinstance(x, dict) else x[rows] for name, x in feed.items()}
        for got, wanted in zip(ours.run(None, given), theirs.run(None, given), strict=True):
            if isinstance(wanted, list):
                assert type(got) is list and list(map(set, got)) == list(map(set, wanted))
                got, wanted = (
                    pd.DataFrame(each).sort_index(axis=1).values for each in (got, wanted)
                )
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
            else:
                np.testing.assert_array_equal(got, wanted)


def check(estimator, x, y=None, **options):
    assert_as_in_onnx_runtime(skl2onnx.to_onnx(estimator.fit(x, y), x[:1], **options), {"X": x})


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(loss="log_loss", random_state=0),
        svm.LinearSVC(),
        svm.SVC(),
        svm.SVC(probability=True, random_state=0),
        svm.SVC(kernel="poly", coef0=0.5),
        svm.NuSVC(nu=0.2, kernel="sigmoid", gamma=0.01),
        svm.SVC(kernel="linear"),
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(min_samples_leaf=3, **FEW),
        ensemble.GradientBoostingClassifier(**FEW),
        ensemble.AdaBoostClassifier(**FEW),
        neural_network.MLPClassifier((8,), max_iter=20, random_state=0),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(1),
        calibration.CalibratedClassifierCV(linear_model.LogisticRegression(), cv=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifiers(estimator, labels):
    check(estimator, X, LABELS[labels])


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.Ridge(),
        svm.SVR(),
        svm.LinearSVR(),
        svm.OneClassSVM(nu=0.3, tol=0.1),
        ensemble.ExtraTreesRegressor(**FEW),
        ensemble.GradientBoostingRegressor(**FEW),
        neural_network.MLPRegressor(hidden_layer_sizes=(8,), max_iter=20, random_state=0),
        cluster.KMeans(3, random_state=0),
        make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(3), svm.SVR(kernel="poly")),
        make_pipeline(preprocessing.RobustScaler(), preprocessing.PolynomialFeatures()),
        make_pipeline(preprocessing.MinMaxScaler(), preprocessing.Binarizer(threshold=0.4)),
        *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressors_and_transformers(estimator):
    check(estimator, X, SIGNAL)


def test_several_targets():
    for estimator in (linear_model.LinearRegression(), ensemble.RandomForestRegressor(**FEW)):
        check(estimator, X, X[:, :3] * SIGNAL[:, None])


def test_an_isolation_forest():
    check(ensemble.IsolationForest(**FEW), X, target_opset={"": 18, "ai.onnx.ml": 3})


def test_float64_features():
    pipeline = make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge())
    check(pipeline, X.astype("f8"), SIGNAL)


def test_missing_values_in_scikit_learn():
    check(make_pipeline(impute.SimpleImputer(), linear_model.Ridge()), HOLED, SIGNAL)
    check(ensemble.RandomForestRegressor(**FEW), HOLED, SIGNAL)


@pytest.mark.parametrize(
    "target", [SIGNAL, SIGNAL > 1, CLASSES], ids=["value", "binary", "classes"]
)
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_with_missing_values_and_categories(library, target):
    is_value, types = target.dtype.kind == "f", [("X", FloatTensorType([None, 6]))]
    target = target if is_value else target.astype(int)
    if library == "lightgbm":
        kind = lightgbm.LGBMRegressor if is_value else lightgbm.LGBMClassifier
        fitted = kind(**FEW, verbose=-1, n_jobs=1, min_data_per_group=5, min_child_samples=5)
        fitted.fit(HOLED, target, categorical_feature=[5])
        model = onnxmltools.convert_lightgbm(fitted, initial_types=types)
    else:
        kind = xgboost.XGBRegressor if is_value else xgboost.XGBClassifier
        fitted = kind(**FEW, n_jobs=1).fit(HOLED, target)
        model = onnxmltools.convert_xgboost(fitted, initial_types=types)
    assert_as_in_onnx_runtime(model, {"X": HOLED})
    predicted = tynx.Session(model).run(None, {"X": HOLED})[0].reshape(-1)
    np.testing.assert_allclose(predicted, fitted.predict(HOLED), atol=1e-4)


def test_a_table_of_mixed_columns():
    frame = pd.DataFrame({"age": HOLED[:, 0], "size": X[:, 5].astype(np.int64)})
    frame["city"], frame["kind"] = LABELS["strings"], LABELS["binary-strings"]
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["age"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"]),
        (preprocessing.OneHotEncoder(), ["size"]),
        (preprocessing.OrdinalEncoder(), ["kind"]),
    )
    pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(min_samples_leaf=5, **FEW))
    kinds = [
        data_types.FloatTensorType,
        data_types.Int64TensorType,
        *[data_types.StringTensorType] * 2,
    ]
    types = [(name, kind([None, 1])) for name, kind in zip(frame, kinds, strict=True)]
    model = skl2onnx.convert_sklearn(pipeline.fit(frame, LABELS["strings"]), initial_types=types)
    frame.loc[0, "city"] = "unseen"
    assert_as_in_onnx_runtime(model, {name: frame[[name]].to_numpy() for name in frame})


@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 2)}, {"analyzer": "char"}], ids=str)
def test_text(options):
    words = np.array(["The", "cat", "sat,", "on", "a", "mat.", "Dogs", "don't", "café", "42"])
    texts = np.array([" ".join(RANDOM.choice(words, RANDOM.integers(1, 9))) for _ in X], object)
    vectorizer = feature_extraction.text.TfidfVectorizer(**options)
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(texts, CLASSES)
    model = skl2onnx.convert_sklearn(
        pipeline,
        initial_types=[("X", data_types.StringTensorType([None]))],
        options={id(vectorizer): {"locale": "C.UTF-8"}},
    )
    assert_as_in_onnx_runtime(model, {"X": texts})


def test_dicts():
    rows = [{f"f{i}": float(x) for i, x in enumerate(row) if x > 0} for row in X]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.Ridge())
    kind = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    )
    model = skl2onnx.convert_sklearn(pipeline.fit(rows, SIGNAL), initial_types=[("X", kind)])
    assert_as_in_onnx_runtime(model, {"X": rows[3] | {"unseen": 1.0}})


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LogisticRegression(C=1e-4),
        neural_network.MLPClassifier((8,), max_iter=1, random_state=0),
    ],
    ids=["linear", "mlp"],
)
def test_a_classifier_trains_and_saves(estimator, tmp_path):
    pipeline = make_pipeline(preprocessing.StandardScaler(), estimator).fit(X, CLASSES)
    file = skl2onnx.to_onnx(pipeline, X[:1], options={"zipmap": False})
    model = tynx.load(file.SerializeToString(), trainable="auto")
    optimizer, labels, losses = tynx.optim.Adam(model.parameters(), 0.05), tynx.tensor(CLASSES), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = tynx.nn.functional.nll_loss(model(tynx.tensor(X))["probabilities"].log(), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.85 * losses[0]
    model.save(tmp_path / "tuned.onnx")
    saved = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"X": X})[1]
    np.testing.assert_allclose(saved, model(tynx.tensor(X))["probabilities"].detach(), atol=1e-5)
