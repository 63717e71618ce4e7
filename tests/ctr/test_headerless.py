"""Files without a header are read with --columns, and labels of any two values with --positive."""

import gzip

import pytest

from pmt.ctr.reader import ClickLog, Form
from pmt.ctr.reader import text as text_file
from pmt.ctr.schema import LogError, Schema
from tests.ctr.logs import (
    DENSE,
    HEADER,
    as_text,
    contents,
    criteo_rows,
    fnv,
    read,
    refusal,
    shop_rows,
    write,
)
from tests.ctr.test_saved_forms import FORMS, SHOP_READ

SHOP = shop_rows()
RATINGS = "7::1190::5::900000760\n7::660::3::900002109\n8::1190::4::900001968\n"
RATING_COLUMNS = Form(("user", "item", "rating", "time"))
CENSUS = "39, Private, ?, <=50K\n50, ?, 13, >50K\n38, Private, 40, <=50K\n\n"


@pytest.mark.parametrize("form", sorted(set(FORMS) - {"trailing separator in data"}))
def test_every_saved_form_without_its_header(tmp_path, form):
    file = write(tmp_path / "log", FORMS[form](SHOP, ","))
    assert read(file, dense=DENSE, form=Form(tuple(HEADER))) == SHOP_READ


@pytest.mark.parametrize("separator", ["::", " ", "   ", "\t", ", "])
@pytest.mark.parametrize("header", [False, True])
def test_ratings(tmp_path, monkeypatch, separator, header):
    text = ("user::item::rating::time\r\n" * header + RATINGS * 9).replace("::", separator)
    file = write(tmp_path / "log", gzip.compress(text.encode()))
    for form in [RATING_COLUMNS] + [Form()] * header:
        log = ClickLog.discover([file], "rating", ignore=["time"], threshold=4, form=form)
        with monkeypatch.context() as patch:
            patch.setattr(text_file, "MAX_ROW_BYTES", 70)
            found = contents(log)
        assert found["labels"] == [1, 0, 1] * 9
        assert found["bags"] == [[fnv(v)] for v in ["1190", "660", "1190"] * 9 + [*"778"] * 9]


def test_a_quote_between_colons_is_text(tmp_path):
    file = write(tmp_path / "log", '1::"Heat, Cold: II::A|B\n0::Up::A\n')
    bags = read(file, form=Form(("label", "a", "b")))["bags"]
    assert bags == [[fnv('"Heat, Cold: II')], [fnv("Up")], [fnv("A"), fnv("B")], [fnv("A")]]


def test_a_quoted_cell_may_have_spaces(tmp_path):
    text = '"label" "city"\n 1  "New York"\n0 Rome \n'
    assert read(write(tmp_path / "log", text))["bags"] == [[fnv("New York")], [fnv("Rome")]]
    found = refusal(write(tmp_path / "log", text + '1 "Rio\n0 "Oslo"\n'))
    assert found.startswith(", row 4") and "opens a quote" in found


@pytest.mark.parametrize("title", ["", "|a note\n"])
def test_a_census(tmp_path, title):
    schema = Schema("income", ("age", "hours"), ("work",), positive=">50K")
    form = Form(("Age", "work", "hours", "income"))
    assert contents(ClickLog([write(tmp_path / "log", title + CENSUS)], schema, form)) == {
        "labels": [0, 1, 0],
        "dense": [[39, 0], [50, 13], [38, 40]],
        "bags": [[fnv("Private")], [fnv("?")], [fnv("Private")]],
    }


@pytest.mark.parametrize("options", [{}, {"label": "income"}], ids=str)
@pytest.mark.parametrize(
    "text",
    [RATINGS, CENSUS, "p,x,s,n\ne,x,s,y\n", "1 a b 2\n0 c d 3\n", "7,4,a,click\n8,4,b,click\n"],
)
def test_the_error_names_the_option(tmp_path, text, options):
    assert "name its 4 columns with --columns" in refusal(write(tmp_path / "log", text), **options)


@pytest.mark.parametrize(
    "text, message",
    [
        ("1,a,2\n0,b,3\n", ": its rows have 3 cells, but --columns names 4"),
        ("u,i,r,t\n1,2,5,3\n", ", row 1: this looks like a header"),
        (RATINGS + "1::2\n", ", row 4, column 'rating': the row ends before"),
        ("1::2\n" + RATINGS, ", row 1, column 'rating': the row ends before"),
    ],
)
def test_columns_that_do_not_fit(tmp_path, text, message):
    file = write(tmp_path / "log", text)
    assert refusal(file, label="rating", threshold=4, form=RATING_COLUMNS).startswith(message)


def test_only_the_first_part_may_have_the_header(tmp_path):
    first = write(tmp_path / "a", as_text([row[::-1] for row in [HEADER, *SHOP[:9]]]))
    second, last = (
        write(tmp_path / "b", as_text(SHOP[9:-1])),
        write(tmp_path / "c", as_text(SHOP[-1:])),
    )
    assert read(first, second, last, dense=DENSE, form=Form(tuple(HEADER))) == SHOP_READ


def test_columns_overrule_criteos(tmp_path):
    names = ("label", *(f"x{n}" for n in range(39)))
    log = ClickLog.discover([write(tmp_path / "log", as_text(criteo_rows()))], form=Form(names))
    assert "x38" in log.schema.columns


def labels(tmp_path, positive, *files):
    texts = ("y,x\n" + "".join(f"{word},a\n" for word in words) for words in files)
    paths = [write(tmp_path / str(n), text) for n, text in enumerate(texts)]
    log = ClickLog(paths, Schema("y", (), ("x",), positive=positive))
    log.survey()
    return contents(log)["labels"]


@pytest.mark.parametrize(
    "positive, words",
    [
        (">50K", ["<=50K", " >50K", ">50k"]),
        ("no", ["yes", "No", "NO"]),
        ("2", ["1", "2.0", "2"]),
        ("0", ["1", "0", "0"]),
        ("click", ["none", "click", "Click"]),
    ],
)
def test_the_positive_label_counts_as_one(tmp_path, positive, words):
    assert labels(tmp_path, positive, words[:1], words[1:]) == [0, 1, 1]


@pytest.mark.parametrize(
    "files, message",
    [
        ([["good", "bad", "bad", "so-so"]], "row 5, column 'y': 'so-so' is a third label"),
        ([["good", "bad"], ["good", "poor"]], "1, row 3, column 'y': 'poor' is a third label"),
        ([["good", ""]], "row 3, column 'y': an empty cell is not a label"),
        ([["fine", "bad"]], "--positive 'good' is not one of the labels 'fine', 'bad'"),
        ([["bad"], ["bad"]], "--positive 'good' never occurs"),
    ],
)
def test_labels_that_do_not_fit(tmp_path, files, message):
    with pytest.raises(LogError, match=message):
        labels(tmp_path, "good", *files)


@pytest.mark.parametrize("word", [">50K", "2"])
def test_the_error_for_a_label_names_the_option(tmp_path, word):
    assert "--positive" in refusal(write(tmp_path / "log", f"label,x\n{word},a\n"))


def test_a_threshold_excludes_a_positive_label(tmp_path):
    file = write(tmp_path / "log", "y,x\n1,a\n")
    with pytest.raises(LogError, match="--positive and --threshold"):
        contents(ClickLog([file], Schema("y", (), ("x",), threshold=1, positive="1")))


def test_spaces_in_a_header_do_not_separate_it(tmp_path):
    found = refusal(write(tmp_path / "log", "user id,did click\na,1\nb,0\n"))
    assert found == ": say with --label which column is the label: 'user id', 'did click'"
