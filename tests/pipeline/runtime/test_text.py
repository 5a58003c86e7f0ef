from pipeline.runtime import text


def test_names_stay_text_in_a_spreadsheet():
    row = ["=A1", " +1", "\t@x", "a;=A1", "-", -1.5]
    assert text.csv_text([row]) == '"\'=A1","\' +1","\'\t@x","a;=A1","\'-",-1.5\n'
