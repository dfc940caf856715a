import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import reference

import gpusmooth

checks = pytest.importorskip("sklearn.utils.estimator_checks")


@pytest.fixture
def training_data(rng):
    X = rng.random((80, 2))
    return X, np.sin(9 * X[:, :1]) * [1, -2] + 0.1 * rng.standard_normal((80, 2))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ["LowessRegressor", "LowessSmoother"])
def test_estimators_pass_sklearn_checks(name):
    estimator = getattr(gpusmooth.sklearn, name)()
    checks.check_estimator(estimator)
    checks.check_dataframe_column_names_consistency(name, estimator)


def test_weighted_multi_output_regressor_matches_reference(training_data, rng):
    (X, y), weights, at = training_data, rng.random(80), np.array([0.2, 0.9])
    model = gpusmooth.sklearn.LowessRegressor(frac=0.3, it=2).fit(
        X[:, :1], y, sample_weight=weights
    )
    expected = [
        reference.smooth(output, x=X[:, 0], frac=0.3, it=2, weights=weights, at=at)
        for output in y.T
    ]
    assert_allclose(model.predict(at[:, None]).T, expected, 0, 1e-10)
    assert model.fit_.sigma.shape == (2,)


def test_regressor_with_several_predictors_matches_lowess_nd(training_data):
    X, y = training_data
    model = gpusmooth.sklearn.LowessRegressor(degree=2, neighbors=30)
    assert_allclose(model.fit(X, X[:, 0] * X[:, 1]).predict([[0.3, 0.5]]), [0.15])
    assert_allclose(
        model.fit(X, y).predict(X).T, gpusmooth.lowess_nd(y.T, x=X, degree=2, neighbors=30)
    )
    with pytest.raises(ValueError, match="^frac is out of range"):
        model.set_params(neighbors=None, frac=-3).fit(X, y)


def test_integer_weights_repeat_rows_unless_they_are_large(training_data, rng):
    x, y, counts = training_data[0][:, 0], training_data[1][:, 0], rng.integers(1, 4, 80)
    model = gpusmooth.sklearn.LowessRegressor(it=1)
    expected = reference.smooth(y.repeat(counts), x=x.repeat(counts), it=1, at=x)
    assert_allclose(model.fit(x[:, None], y, counts).predict(x[:, None]), expected, 0, 1e-10)
    expected = reference.smooth(y, x=x, it=1, weights=counts)
    assert_allclose(
        model.fit(x[:, None], y, counts * 10**9).predict(x[:, None]), expected, 0, 1e-10
    )


@pytest.mark.parametrize("unit", [1, 0.37, 30])
def test_poisson_exposure_is_applied_once(rng, unit):
    x, exposure = np.arange(80.0), unit * rng.integers(1, 6, 80)
    rates = rng.gamma(9, 0.035, 80).round(2)
    model = gpusmooth.sklearn.LowessRegressor(family="poisson").fit(x[:, None], rates, exposure)
    expected = gpusmooth.lowess(rates * exposure, weights=exposure, family="poisson")
    assert_allclose(model.predict(x[:, None]), expected, 1e-9)
    assert_allclose(expected.mean(), rates.mean(), 0.05)


def test_smoother_matches_reference_on_each_row(rng):
    x, rows = np.sort(rng.random(50)), rng.standard_normal((3, 50))
    rows[1, 7] = np.nan
    smoother = gpusmooth.sklearn.LowessSmoother(x=x, frac=0.3, it=1)
    assert_allclose(smoother.fit_transform(rows)[1], reference.smooth(rows[1], x=x, frac=0.3, it=1))
    masked = np.ma.masked_equal(np.nan_to_num(rows, nan=-99), -99)
    actual = smoother.set_params(fill_gaps=True).transform(masked)
    assert_allclose(actual[1], reference.smooth(rows[1], x=x, frac=0.3, it=1, at=x))
    assert_allclose(smoother.set_params(derivative=1).transform([3 * x]), 3)
    with pytest.raises(ValueError, match="^x has shape"):
        smoother.fit(rows[:, 1:])


def test_estimators_work_in_pipeline_and_grid_search(training_data, rng):
    from sklearn import linear_model, model_selection, pipeline, preprocessing

    X, y = training_data
    steps = pipeline.make_pipeline(
        preprocessing.StandardScaler(), gpusmooth.sklearn.LowessRegressor()
    )
    search = model_selection.GridSearchCV(steps, {"lowessregressor__frac": [1, 0.15]}, cv=3)
    assert search.fit(X[:, :1], y).best_params_ == {"lowessregressor__frac": 0.15}
    assert search.best_score_ > 0.9

    pd = pytest.importorskip("pandas")
    spectra = pd.DataFrame(X[:, :1] * np.hanning(40) + 0.05 * rng.standard_normal((80, 40)))
    smoother = gpusmooth.sklearn.LowessSmoother(frac=0.2).set_output(transform="pandas")
    spectra = spectra.add_prefix("nm")
    assert smoother.fit_transform(spectra).columns.equals(spectra.columns)
    steps = pipeline.make_pipeline(smoother, linear_model.Ridge(0.1))
    search = model_selection.GridSearchCV(steps, {"lowesssmoother__frac": [0.2, 0.5]}, cv=3)
    assert search.fit(spectra, X[:, 0]).best_score_ > 0.95


@pytest.mark.parametrize(
    "span", [{"frac": [0.2, 0.5, 1]}, {"neighbors": [5, 9, 30]}, {"bandwidth": [3, 6, 20.0]}]
)
@pytest.mark.parametrize("derivative", [0, 1])
def test_smoother_accepts_a_span_for_each_row(rng, span, derivative):
    rows = rng.standard_normal((3, 30))
    x = np.cumsum(rng.random((3, 30)), axis=1)
    smoother = gpusmooth.sklearn.LowessSmoother(x=x, derivative=derivative, **span)
    expected = gpusmooth.fit(rows, x=x, **span).predict(derivative=derivative)
    assert_allclose(smoother.fit_transform(rows), expected, 0, 1e-10)
    with pytest.raises(ValueError, match=f"^{next(iter(span))} has shape"):
        smoother.set_params(x=None).fit(rows[:2])
