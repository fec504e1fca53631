from xml.etree import ElementTree

from portackpt import Difference, RestoreReport

REPORT = RestoreReport(
    restored=["a"],
    missing=[f"w{n}" for n in range(12)],
    unexpected=["<script>\u202e"],
    differences=[Difference("note", "\x1b[2J", "b")],
)


def test_text_is_cut_short_and_escaped():
    assert repr(REPORT).splitlines()[11:] == [
        "    w9",
        "    and 2 more",
        "  unexpected (1):",
        r"    <script>\u202e",
        "  differences (1):",
        r"    note: \x1b[2J in the file, b in the target",
    ]


def test_a_notebook_gets_every_entry_as_text():
    sections = ElementTree.fromstring(REPORT._repr_html_().replace(" open>", ">")).iter("details")
    shown = {section[0].text: section[1].text.splitlines() for section in sections}
    assert shown["restored (1)"] == ["a"]
    assert shown["missing (12)"] == REPORT.missing
    assert shown["unexpected (1)"] == [r"<script>\u202e"]
