from jaxrer import __main__ as demo


def test_the_demo_learns_and_its_derivative_is_the_divergence(capsys):
    demo.main()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    rows = [line for line in lines if len(line) == 7 and line[0] in map(str, demo.LAMS)]
    assert len(rows) == 2 * len(demo.LAMS)
    assert all(row[3] == row[5] for row in rows)
    assert all(float(row[2]) < 0.1 for row in rows if row[0] == "0.001")
