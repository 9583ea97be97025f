"""N-grams and TF-IDF, against scikit-learn's vectorisers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.linear_model
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

import snugfit
from snugfit.data.tables import batches

WORDS = ["not", "good", "bad", "very", "plot", "été", "a", "東京タワー"]


@pytest.fixture(scope="module")
def reviews():
    rng = np.random.default_rng(0)
    texts = pd.Series([", ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(400)])
    stars = texts.str.count("good") - 2 * texts.str.count("not, good") + rng.normal(0, 0.1, 400)
    return pd.DataFrame({"review": texts.str.title(), "stars": stars})


def runs_of_four(text):
    padded = [f"_{word}_" for word in text.lower().split(", ")]
    return [word[k : k + 4] for word in padded for k in range(max(1, len(word) - 3))]


@pytest.mark.parametrize("tfidf", [False, True])
@pytest.mark.parametrize(("ngrams", "characters"), [(1, 4), (2, None), (2, 4)])
def test_the_fit_is_ridge_on_the_vectorisers_matrix(reviews, tfidf, ngrams, characters):
    options = {"ngrams": ngrams, "char_ngrams": characters, "tfidf": tfidf, "text": "review"}
    model = snugfit.Ridge(tol=1e-10).fit(snugfit.Dataset(reviews, target="stars", **options))
    kind, counting = (TfidfVectorizer, "sublinear_tf") if tfidf else (CountVectorizer, "binary")
    parts = [kind(ngram_range=(1, ngrams), token_pattern=r"\w+", **{counting: True})]
    parts += [kind(analyzer=runs_of_four, **{counting: True})] * bool(characters)
    X = scipy.sparse.hstack([each.fit_transform(reviews.review) for each in parts]).toarray()
    expected = sklearn.linear_model.Ridge().fit(X, reviews.stars).predict(X)
    np.testing.assert_allclose(model.predict(reviews), expected, atol=1e-4)


def test_the_strongest_features_are_named_by_their_words(reviews):
    data = snugfit.Dataset(reviews, target="stars", text="review", ngrams=2, char_ngrams=3)
    found = snugfit.inspect(snugfit.Ridge().fit(data))["strongest_features"]
    assert found[0]["name"] == "review has not good"
    assert "review contains _go" in [each["name"] for each in found]


def test_a_bucket_without_a_name_is_not_listed():
    ids = np.arange(24_000) % 12_000
    frame = pd.DataFrame({"user": [f"u{k}" for k in ids], "y": (ids > 11_900) + ids % 2 / 9})
    found = snugfit.inspect(snugfit.Ridge().fit(snugfit.Dataset(frame, target="y")))
    assert [each["name"][:6] for each in found["strongest_features"]] == ["user=u"] * 20


def test_the_model_does_not_depend_on_how_the_rows_are_cut(reviews, monkeypatch):
    frame = reviews.assign(title=reviews.review.mask(reviews.index % 5 == 0).shift(250))
    options = {"target": "stars", "text": "review,title", "ngrams": 3, "char_ngrams": 3}
    whole = snugfit.Ridge(random_state=0).fit(snugfit.Dataset(frame, **options))
    monkeypatch.setattr(batches, "BATCH_BYTES", 20_000)
    stream = snugfit.Dataset([frame[:100], frame[100:]], **options)
    cut = snugfit.Ridge(random_state=0).fit(stream)
    assert cut._model.encoding == whole._model.encoding
    np.testing.assert_array_equal(cut.predict(frame), whole.predict(frame))
