"""Heads fitted directly on features, against scikit-learn's linear models."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeClassifierCV
from sklearn.metrics import r2_score
from test_tasks import make

from finetune_app.core.errors import TrainingError
from finetune_app.tasks import ridge as ours
from finetune_app.tasks.clusters import clusters_of

TASKS = ["single_label", "multi_label", "regression"]


def problem(name, rows=300, noise=1.0):
    """Correlated features far from zero, as a backbone's are."""
    random = np.random.default_rng(0)
    hidden = random.normal(size=(rows, 12))
    features = 40 + 5 * hidden @ random.normal(size=(12, 24)) + random.normal(size=(rows, 24))
    signal = 3 * hidden[:, :3] + [2, 0, -2] + noise * random.normal(size=(rows, 3))
    targets = {
        "single_label": signal.argmax(1),
        "multi_label": (signal > 0).astype(np.float32),
        "regression": (signal * [1, 100, 0.01] + 7).astype(np.float32),
    }[name]
    return torch.tensor(features, dtype=torch.float32), targets


def standardised(features):
    centred = features - features.mean(0)
    return (centred / centred.std()).double().numpy()


def scores_of(task, logits, targets):
    return task.scores(task.reduce(logits, torch.tensor(targets)).numpy(), targets)


@pytest.mark.parametrize(
    ("rows", "width", "group"), [(30, 8, 1), (20, 50, 1), (60, 5, 12), (21, 40, 3)]
)
def test_ridge_and_its_held_out_outputs_match_scikit_learn(rows, width, group):
    torch.manual_seed(0)
    features, outputs, weights = torch.randn(rows, width), torch.randn(rows, 2), torch.rand(rows)
    weights, groups = weights / weights.mean(), torch.randperm(rows).numpy() // group
    ridge = ours.Ridge(features, lambda chosen: outputs[chosen], weights, groups)

    def reference(kept):
        return Ridge(0.7).fit(*(part[kept].numpy() for part in (features, outputs, weights)))

    whole, (weight, bias) = reference(groups >= 0), ridge.solve(0.7)
    assert np.c_[weight, bias] == pytest.approx(np.c_[whole.coef_, whole.intercept_], abs=1e-4)
    found = ridge.held_out(0.7, np.arange(rows)).numpy()
    for held in (groups == number for number in set(groups)):
        expected = reference(~held).predict(features[held].numpy())
        assert found[held] == pytest.approx(expected, abs=1e-3)


def test_the_regression_head_is_ridge_on_standardised_targets():
    features, targets = problem("regression")
    task, _ = make("regression", targets)
    weight, bias, evidence = task.fit_head(features, targets)
    inputs = (features - features.mean(0)) / (features.std(0) + features.std(0).mean() / 10)
    inputs = (inputs / inputs.std(0).norm()).numpy()
    expected = Ridge(evidence["regularisation"]).fit(inputs, targets).predict(inputs)
    found = task.values((features @ weight.T + bias).numpy())
    assert (np.abs(found - expected) / targets.std(0)).max() < 1e-3
    assert evidence["held_out"]["r2"] > 0.8


@pytest.mark.parametrize("name", TASKS)
def test_out_of_fold_logits_learn_signal_and_never_their_own_label(name):
    features, targets = problem(name)
    task, _ = make(name, targets, class_weights=None, select="auto")
    metric = task.metrics[0]
    assert scores_of(task, task.out_of_fold(features, targets), targets)[metric] > 0.8
    # With a feature for each row, a head that saw a row's label would get it right.
    logits = task.out_of_fold(torch.eye(len(targets)), targets)
    guess = task.baseline_and_intervals(
        task.reduce(logits, torch.tensor(targets)).numpy(), targets
    )["baseline"]
    assert scores_of(task, logits, targets)[metric] < guess[metric] + 0.08


def test_the_fitted_head_is_as_sure_as_label_smoothing_asks():
    targets = np.arange(200) % 2
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0)) / 20
    features[:, 0] += torch.tensor(targets)
    task, _ = make("single_label", targets, "ab", label_smoothing=0.2)
    weight, bias, _ = task.fit_head(features, targets, None)
    confidence = (features @ weight.T + bias).softmax(1).amax(1)
    assert float(confidence.mean()) == pytest.approx(0.9, abs=0.02)


def test_a_group_is_held_out_whole():
    random, groups = np.random.default_rng(0), np.arange(240) // 4
    features = torch.tensor(random.normal(size=(60, 80))[groups], dtype=torch.float32)
    targets = random.integers(3, size=60)[groups]
    task, _ = make("single_label", targets)
    assert task.fit_head(features, targets)[2]["held_out"]["accuracy"] > 0.9
    assert task.fit_head(features, targets, groups)[2]["held_out"]["accuracy"] < 0.6


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("features", [torch.eye(2), torch.full((2, 5), 0.1)])
def test_the_smallest_problems_give_finite_heads(name, features):
    targets = np.arange(2) if name == "single_label" else np.eye(2, dtype=np.float32)
    task, _ = make(name, targets, "ab")
    weight, bias, _ = task.fit_head(features, targets, np.zeros(2))
    assert all(
        part.isfinite().all() for part in (weight, bias, task.out_of_fold(features, targets))
    )
    with pytest.raises(TrainingError, match="finite features"):
        task.fit_head(features / 0, targets)


@pytest.mark.parametrize("seed", [0, 1])
def test_few_images_with_many_dead_features_can_be_fitted(seed):
    random, targets = np.random.default_rng(seed), np.arange(24) % 3
    alive = (random.random((24, 512)) < 0.2) & (random.random(512) < 0.3)
    features = torch.tensor(random.random((24, 512)) * alive + np.eye(3, 512)[targets]).float()
    weight, bias, _ = make("single_label", targets)[0].fit_head(features, targets)
    assert (features @ weight.T + bias).argmax(1).tolist() == targets.tolist()


def test_features_of_any_width_are_scored_on_the_same_rows(monkeypatch):
    monkeypatch.setattr("finetune_app.tasks.ridge_solver._CELLS_AT_ONCE", 400)
    torch.manual_seed(0)
    wanted, features = torch.randn(300, 2), torch.randn(300, 40)
    narrow, wide = (
        ours.Ridge(own, wanted.__getitem__, torch.ones(300), None).choose(False)[1]
        for own in (features[:, :2], features)
    )
    assert narrow.tolist() == wide.tolist()


def _shots(random, specimens, width=200):
    """Eight shots of each specimen. Its own marks dwarf the faint sign of its class."""
    labels = np.arange(specimens) % 2
    features = random.normal(size=(specimens, width))
    features[:, :60] += 0.4 * labels[:, None]
    shots = features.repeat(8, 0) + 0.3 * random.normal(size=(8 * specimens, width))
    return torch.tensor(shots).float(), labels.repeat(8)


def test_shots_of_one_specimen_share_a_cluster_and_groups_stay_whole():
    features, targets = _shots(np.random.default_rng(0), 60)
    clusters = clusters_of(ours.standardised(features)[0], targets, None).reshape(60, 8)
    assert (clusters == clusters[:, :1]).all(1).mean() > 0.7
    groups = np.random.default_rng(1).integers(100, size=480)
    clusters = clusters_of(ours.standardised(features)[0], targets, groups)
    assert len(set(zip(groups, clusters, strict=True))) == len(set(groups))
    assert len(set(clusters)) < len(set(groups))


def test_unmarked_shots_do_not_lower_the_penalty_as_leaving_one_out_would():
    random = np.random.default_rng(0)
    features, targets = _shots(random, 60)
    new_features, new_targets = _shots(random, 400)
    task, _ = make("single_label", targets, "ab")
    weight, bias, evidence = task.fit_head(features, targets)
    accuracy = ((new_features @ weight.T + bias).argmax(1).numpy() == new_targets).mean()
    inputs, mean, divisors = ours.standardised(features)
    one_out = RidgeClassifierCV([100, 10, 1, 0.1, 0.01, 0.001]).fit(inputs, targets)
    assert evidence["regularisation"] > one_out.alpha_
    assert accuracy > one_out.score((new_features - mean) / divisors, new_targets)


@pytest.mark.parametrize("noise", [0.01, 3.0])
def test_a_validation_split_chooses_the_penalty_that_is_best_on_it(noise):
    random = np.random.default_rng(0)
    features = torch.tensor(random.normal(size=(300, 20))).float()
    targets = (features[:, :5].sum(1, True)).numpy()
    validation = ours.Validation(features[200:] + noise * torch.randn(100, 20), targets[200:])
    task, _ = make("regression", targets[:200], "a")
    evidence = task.fit_head(features[:200], targets[:200], None, validation)[2]

    inputs, mean, divisors = ours.standardised(features[:200])
    held_out = ((validation.features - mean) / divisors).numpy()

    def score(penalty):
        return Ridge(penalty).fit(inputs.numpy(), targets[:200]).score(held_out, targets[200:])

    best = max(map(score, (100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.001)))
    assert score(evidence["regularisation"]) == pytest.approx(best, abs=1e-5)


def test_a_column_that_the_validation_split_lacks_is_fitted_as_without_that_split():
    random = np.random.default_rng(0)
    features = torch.tensor(random.normal(size=(300, 10))).float()
    targets = features[:, :2].numpy().copy()
    targets[190:, 1] = np.nan
    task, _ = make("regression", targets[:200], "ab")
    validation = ours.Validation(features[200:], targets[200:])
    weight = task.fit_head(features[:200], targets[:200], None, validation)[0]
    torch.testing.assert_close(weight[1], task.fit_head(features[:200], targets[:200])[0][1])


def test_many_columns_with_a_few_gaps_each_share_one_fit_that_is_nearly_their_own():
    random = np.random.default_rng(0)
    features = torch.tensor(random.normal(size=(2000, 10))).float()
    whole = features.numpy() @ random.normal(size=(10, 40)).astype(np.float32) + 5
    targets = np.where(random.random(whole.shape) < 0.1, np.nan, whole)
    task, _ = make("regression", targets, [f"column {n}" for n in range(40)])
    weight, bias, _ = task.fit_head(features, targets)
    fitted = task.values((features @ weight.T + bias).numpy())
    assert r2_score(whole, fitted, multioutput="raw_values").min() > 0.995
    assert task.seconds_to_fit(targets, 10) == task.seconds_to_fit(whole, 10)
    sparse = np.where(random.random(whole.shape) < 0.5, np.nan, whole)
    assert task.seconds_to_fit(sparse, 10) > 20 * task.seconds_to_fit(whole, 10)
