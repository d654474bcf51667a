import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentia as lt
from latentia._tools.traces import check_block_size, read_trace

GOOD = '{"input_length": 9, "output_length": 1}\n\n'
HEADER = "input_length,output_length,hash_ids\n"
DATED = "timestamp;input_length;output_length\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def call(text, limit=None):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trace(path, limit)

    return call


def rows(trace):
    return [(one.input_length, one.output_length, one.hash_ids) for one in trace.requests]


@pytest.mark.parametrize(
    "text",
    [
        '{"timestamp": 5, "input_length": 9, "output_length": 0, "hash_ids": null}\n'
        '{"timestamp": 2.5, "input_length": 600, "output_length": 3, "hash_ids": [7, 8]}',
        '{"Timestamp": 5, "inputLength": 9, "output_length": 0, "prompt_tokens": 1}\n\ufeff'
        '{"TIMESTAMP": 2, "input_tokens": "600", "output_tokens": 3, "Hash_IDs": [7, 8]}',
        'timestamp,input_length,output_length,hash_ids\n5,9,0,\n2.5,600,3, "[7, 8]"\n',
        "timestamp,hash_ids,input_length,output_length\r5,[],9,0\r2.5,[7, 8],600,3\r",
        "\ufeffTraffic;;\r\n;;\r\nHash IDs; Input Length ;output_length;timestamp;note\r\n"
        ';9.0;0;5;"a;\r\nb"\r\n;;;;\r\n7 8;"600";3;2.5;\r\n\r\n',
        "\ttimestamp\tinput_length\toutput_length\thash_ids\n0\t5\t9\t0\n1\t2.5\t600\t3\t7,8\n",
        '# A comment\ninput_length,output_length,note,hash_ids\n600,3,a[b,7 8\n9,0,5" disk,\n',
        b"input_length,output_length,note,note,hash_ids\n600,3,caf\xe9,,7 8\n9,0\n",
    ],
)
def test_the_same_requests_are_read_however_they_were_saved(read, text):
    assert rows(read(text)) == [(600, 3, [7, 8]), (9, 0, [])]


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("2023-11-16 18:17:04.0319600", "2023-11-16 18:17:03.9799600"),
        ("2024-02-01", "2024-01-02"),
        ("2024-05-10T00:30:00Z", "2024-05-10 02:00:00.009930+02:00"),
        ("11/16/2023 1:05 PM", "11/16/2023 11:05 AM"),
        ("03.02.2024 10:00", "03.02.2024 9:00"),
        ("1 Dec 2023", "Nov 30, 2023"),
    ],
)
def test_dates_order_the_requests(read, later, earlier):
    text = f"TIMESTAMP;ContextTokens;GeneratedTokens\n{later};1;5\n{earlier};2;6\n"
    assert rows(read(text)) == [(2, 6, []), (1, 5, [])]


def test_a_row_without_a_timestamp_stays_behind_the_row_above(read):
    trace = read(DATED + "5;1;1\n;2;1\n3;3;1\n")
    assert [one.input_length for one in trace.requests] == [3, 1, 2]


def test_a_request_without_input_is_set_aside_and_not_counted_to_the_limit(read):
    text = "Timestamp,Model,Request tokens,Response tokens,Total tokens\n"
    trace = read(text + "1,a,30,2,32\n2,a,0,0,0\n3,b,8,0,8\ndamaged\n", limit=2)
    assert (rows(trace), trace.empty_lines) == ([(30, 2, []), (8, 0, [])], [3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + '{"input_length": 9', "line 3: not valid JSON"),
        (GOOD + "[" * 100_000, "line 3: not valid JSON"),
        (GOOD + "[1]", "line 3: each line must be one JSON object"),
        (GOOD + '{"input_length": 9}', "line 3: output_length is missing"),
        (GOOD + '{"input_length": true}', "line 3: input_length is true"),
        (GOOD + '{"input_length": 9, "input_length": 7}', "line 3: input_length is given twice"),
        ("input_length,output_length,Input Length\n9,2,7", "line 1: input_length is given twice"),
        ("input_tokens,prompt_tokens\n9,2", 'as "input_tokens" and "prompt_tokens"'),
        (HEADER + "-1,1", 'line 2: input_length is "-1"; it must be a whole number from 0'),
        (HEADER + "#N/A,1", 'line 2: input_length is "#N/A"'),
        (HEADER + "9,1.5", 'line 2: output_length is "1.5"'),
        (HEADER + "6.000,1", 'line 2: input_length is "6.000"; write it with digits only'),
        (HEADER + '"6,758",1', 'line 2: input_length is "6,758"; write it with digits only'),
        (HEADER + "9,1,1e17", 'line 2: hash_ids holds "1e17"'),
        (HEADER + f"9,1,{2**64}", "a whole number of 64 bits"),
        (HEADER + "600,1,7,8", "line 2: the row has more cells"),
        (HEADER + "600,1,[7,8", "line 2: the bracket of hash_ids is not closed"),
        (HEADER + '9,1\n9,1,"7\n9,1\n', "a quote after line 2 is not closed"),
        (HEADER + "0,1", "the trace holds no requests with input tokens"),
        (HEADER, "the trace holds no requests"),
        (DATED + "soon;1;1", 'line 2: timestamp is "soon"'),
        (DATED + "2,5;1;1", 'line 2: timestamp is "2,5"'),
        (DATED + "01/02/2024;1;1\n02/01/2024;1;1", "the order of lines 2 and 3 depends on"),
        ("a,b\n1,2\n", "line 1: expected one JSON object a line, or a CSV header"),
        (GOOD.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_line_gets_its_number_and_the_cause(read, text, message):
    with pytest.raises(lt.Error) as error:
        read(text)
    assert message in str(error.value)


def test_ids_that_do_not_match_the_block_size_point_to_the_option(read, recwarn):
    trace = read(HEADER + "2048,2,0 1\n2048,2,\n")
    check_block_size(trace, 1024)
    check_block_size(trace, 1000)  # The last, partial block needs no id.
    assert not recwarn
    with pytest.warns(
        UserWarning, match="in 1 of 2 requests: on line 2, 1024 of 2048.*--block-size"
    ):
        check_block_size(trace, 512)
    with pytest.raises(lt.Error, match=r"line 2: hash_ids has 2 ids.*--block-size"):
        check_block_size(trace, 2048)


def test_ids_under_another_name_are_not_dropped_in_silence(read):
    with pytest.warns(UserWarning, match='"block_hashes" is not read'):
        read(json.dumps({"input_length": 9, "output_length": 1, "block_hashes": [1]}))


@settings(max_examples=200)
@given(
    st.sampled_from(["", GOOD, HEADER, DATED]),
    st.lists(st.sampled_from([*'19,;"[]{}:-/.e \n\t\0', "2024", "Jan", '"input_length"', ";1;1"])),
)
def test_any_text_is_read_or_refused(read, start, pieces):
    try:
        trace = read(start + "".join(pieces))
    except lt.Error:
        return
    assert all(one.input_length > 0 for one in trace.requests)
