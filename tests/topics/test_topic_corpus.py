"""Reading documents in the forms that users have them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models import Corpus
from ppl_models.topics.corpus.reading import halves

COUNTS = np.array([[2, 0, 1], [0, 0, 0], [0, 3, 1]])


@given(
    st.lists(st.lists(st.sampled_from(["null", "NA", "é", "e", "語"]), max_size=8), min_size=1),
    st.randoms(),
)
def test_tokens_and_shuffled_repeated_triplets_count_alike(documents, random):
    words = ["null", "NA", "é", "e", "語"]
    wanted = [[document.count(word) for word in words] for document in documents]
    triplets = [(d, word, 1) for d, document in enumerate(documents) for word in document]
    triplets.append((0, "e", 0))
    random.shuffle(triplets)
    corpus = Corpus.from_triplets(triplets, words=words, n_documents=len(documents))
    assert corpus.counts.toarray().tolist() == wanted
    assert Corpus.from_tokens(documents, words=words).counts.toarray().tolist() == wanted
    even, odd = halves(corpus.counts)
    for d, row in enumerate(wanted):
        tokens = np.repeat(np.arange(5), row)
        assert even.toarray()[d].tolist() == np.bincount(tokens[::2], minlength=5).tolist()
        assert odd.toarray()[d].tolist() == np.bincount(tokens[1::2], minlength=5).tolist()


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.float32,
        np.uint8,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.lil_array,
        lambda counts: pd.DataFrame(counts, dtype="Int64"),
        lambda counts: pd.DataFrame(counts).astype("int16[pyarrow]"),
        lambda counts: pd.DataFrame(counts).astype(pd.SparseDtype(int, 0)),
        lambda _: scipy.sparse.csr_array(([1, 1, 1, 0, 1, 3], [2, 0, 0, 1, 2, 1], [0, 3, 4, 6])),
    ],
)
def test_every_form_of_a_matrix_is_the_same_corpus(form):
    counts = Corpus(form(COUNTS)).counts
    assert (counts.toarray() == COUNTS).all()
    assert (counts.nnz, counts.indices.tolist()) == (4, [0, 2, 1, 2])


def test_the_callers_matrix_is_neither_changed_nor_shared():
    matrix = scipy.sparse.csr_array((np.int32([1, 2]), [1, 0], [0, 2]))
    corpus = Corpus(matrix)
    assert matrix.indices.tolist() == [1, 0]
    matrix.data[:] = 7
    assert corpus.n_tokens == 3


def test_texts_keep_odd_words_and_their_labels():
    texts = pd.Series(["null NA café cafe\u0301", "", "हिन्दी привет 猫"], index=["a", "b", "a"])
    corpus = Corpus.from_texts(texts)
    assert set(corpus.words) == {"null", "na", "café", "हिन्दी", "привет", "猫"}
    assert corpus.lengths.tolist() == [4, 0, 3]
    assert corpus[[2, 1]].documents.tolist() == ["a", "b"]


def test_the_real_vocabulary_keeps_null(shared):
    words = shared.data("newsgroups_vocab.csv.gz", keep_default_na=False)["word"]
    assert "null" in Corpus.from_triplets([[0, 0, 1]], words=words).words
    with pytest.raises(ppl.DataError, match="keep_default_na"):
        Corpus.from_triplets([[0, 0, 1]], words=shared.data("newsgroups_vocab.csv.gz")["word"])


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: Corpus([[1, -1]], ["a", "b"], ["x"]), "document 'x' has -1.0 of word 'b'"),
        (lambda: Corpus(scipy.sparse.csr_array([[0, 0], [0, 0.5]])), "document 1 has 0.5"),
        (lambda: Corpus([[1, np.nan]]), "has nan"),
        (lambda: Corpus([[1, np.inf]]), "has inf"),
        (lambda: Corpus(pd.DataFrame({"cat": ["1,5"]})), "'cat' must hold numbers"),
        (lambda: Corpus(np.zeros((0, 3))), "no documents"),
        (lambda: Corpus(["some text"]), "from_texts"),
        (lambda: Corpus(pd.DataFrame({"d": [0], "v": [0], "c": [1]})), "from_triplets"),
        (lambda: Corpus([[1, 1]], ["a", "a"]), "'a' is listed twice"),
        (lambda: Corpus([[1, 1]], ["a"]), "2 words but 1 labels"),
        (lambda: Corpus.from_triplets([[0, 0, 2], [0, 0, -1]]), "'c' must .* row 1"),
        (lambda: Corpus.from_triplets([[0.5, 0, 1]]), "'d' must hold whole"),
        (lambda: Corpus.from_triplets([[10**12, 0, 1]]), "from 0 to 99,999,999"),
        (lambda: Corpus.from_triplets([[0, 2, 1]], words=["a", "b"]), "'v' must .* 0 to 1"),
        (lambda: Corpus.from_tokens(["a b"]), "from_texts"),
        (lambda: Corpus.from_tokens([["a"], [None]]), "missing label at row 1"),
        (lambda: Corpus.from_tokens([["a", "z"]], words=["a"]), "outside the given labels"),
        (lambda: Corpus.from_texts(["fine", None]), "Document 1 is not text"),
        (lambda: Corpus.from_texts(["", "!"]), "empty vocabulary"),
    ],
)
def test_bad_input_is_refused_by_name(read, message):
    with pytest.raises(ppl.DataError, match=message):
        read()
