import logging
import re

from cluster.logs import _Formatter, relay_logs


def test_every_line_of_a_record_names_its_source():
    record = logging.makeLogRecord({"msg": "one\ntwo", "levelno": logging.ERROR, "levelname": "ERROR"})
    assert re.fullmatch(
        r"(\[[-\d]{10} [:\d]{8} decode-0\] )ERROR: one\n\1two", _Formatter("decode-0").format(record)
    )


def test_the_relay_outlasts_its_writers_and_loses_no_last_words(tmp_path, capfd):
    with relay_logs(tmp_path / "log") as pipe:
        for text in ("same\n", "same\n", "cut sho"):
            pipe.write_text(text)
    assert capfd.readouterr().err == "same\nsame\ncut sho\n"
