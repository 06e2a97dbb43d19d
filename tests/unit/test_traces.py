import gzip

import numpy as np
import pytest

from kvferry.observe.records import Arrival, Record, encode
from kvferry.protocol.errors import UsageError
from kvferry.simulator.workloads.synthetic import generate
from kvferry.simulator.workloads.traces import read_trace

EXPECTED = [Arrival(0, 1374, 44), Arrival(4.5, 396, 109)]
OURS = "arrival_s,prompt_tokens,output_tokens\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "trace").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_trace(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        OURS + "1,1374,44\n5.5,396,109",
        gzip.compress((OURS + "1,1374,44\n5.5,396,109").encode(), mtime=0),
        (OURS + "1,1374,44\n5.5,396,109").encode("utf-16"),
        "\ufeff" + OURS.replace("\n", "\r\n") + "\r\n5.5,396,109\r\n,,\r\n1,1374.0,44\r\n",
        "Trafic d'été\n\nOutput Tokens;ARRIVAL_S;Prompt-Tokens\n44;1,0;1.374\n109;5,5;396\n".encode(
            "cp1252"
        ),
        'note\tarrival_s\tprompt_tokens\toutput_tokens\n"two\nlines"\t1\t1,374\t44\n\t5.5\t396\t109\n',
        OURS + '# a comment\n"1,001.0",1374,44\n"1.005,5",396,109',
        "text,instances," + OURS + "# Title,1,1,1374,44\nplain,2,5.5,396,109",
        "cost, net;arrival_s;prompt_tokens;output_tokens\n0,1;1;1374;44\n0,2;5,5;396;109",
        '"a;b;c;d;e"|"arrival_s"|"prompt_tokens"|"output_tokens"\n|1|1374|44\n|5.5|396|109',
        "a;b, " + OURS.replace(",", ", ") + "x, 1, 1374, 44\ny, 5.5, 396, 109",
        OURS + "1,1374,44\n" + OURS + "5.5,396,109\n",
        '{"arrival_s": 1, "prompt_tokens": 1374, "output_tokens": 44, "priority": null}\n\n'
        '{"output_tokens": "109", "arrival_s": 5.5, "prompt_tokens": 396}',
        '{"timestamp": 1000, "input_length": 1374, "output_length": 44}\n'
        '{"timestamp": 5500, "input_length": 396, "output_length": 109}',
        '{"chat_id": 1, "parent_chat_id": -1, "timestamp": 1.0, "input_length": 1374, '
        '"output_length": 44}\n'
        '{"chat_id": 2, "parent_chat_id": 1, "timestamp": 5.5, "input_length": 396, '
        '"output_length": 109}',
        "chat_id,parent_chat_id,timestamp,input_length,output_length\n1,,1,1374,44\n2,1,5.5,396,109",
        "id," + OURS + "a,1,1374,44\nb,5.5,396,109\nTotal,6.5,1770,153",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1374,44\n4.5,396,109",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,1374,44,1418,API log\n7,GPT-4,50,0,50,API log\n9.5,GPT-4,396,109,505,API log",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-16 18:15:46.6805900", "2023-11-16 18:15:51.1805900"),
        ("2023-11-16T18:15:46Z", "2023-11-16T19:15:50.5+01:00"),
        ("20231116T181546", "20231116T181550.5"),
        ("2023-W46-4T18:15:46", "2023-W46-4T18:15:50.5"),
        ("2023-11-16_18:15:46", "2023-11-16_18:15:50.5"),
        ("2023/11/16 18:15:46", "2023/11/16 18:15:50.5"),
        ("11/16/2023 6:15:46 PM", "11/16/2023 6:15:50.5 PM"),
        ("31.01.2024 23:59:58", "01.02.2024 00:00:02.5"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:04.5"),
        ("16 Nov 2023 18:15:46", "16 Nov 2023 18:15:50.5"),
        ("1700158546", "1700158550.5"),
        ("1700158546000000", "1700158550500000"),
        ("1700158546000", "1700158550500"),
    ],
)
def test_dates_come_in_the_usual_spellings(read, first, second):
    assert read(f"{AZURE}{first},1374,44\n{second},396,109") == EXPECTED


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (
            AZURE + "01/02/2024 10:00:00,1,1\n02/02/2024 10:00:00,1,1",
            "line 2: TIMESTAMP .* order of its day",
        ),
        (AZURE + "2024-02-01 10:00:00,1,1\n2024-02-01 10:00:01Z,1,1", "line 3: .* time zone"),
        (AZURE + "45246.75,1,1", "line 2: .* unit"),
        (OURS + "20231116181559,1,1", "line 2: .* unit"),
        (AZURE + "23/11/16 23:59:59,1,1\n23/11/17 00:00:00,1,1", "order of its day"),
        (AZURE + "13/01/2024 10:00,1,1\n01/14/2024 10:00,1,1", "order of its day"),
        (OURS.strip() + ',note\n0,1,1,"cut off\n1,1,1,x', "line 2 .* unclosed quote"),
        (OURS.strip() + ",hash_ids\n0,64,1,1 2 3 4", "line 2 has 4 hash_ids"),
        (AZURE + "2024-02-01,1,1", "line 2: .* no time of day"),
        (AZURE + "15:46.7,1,1", "line 2: .* no date"),
        (OURS + '"1,234",1,1', "line 2: .* thousands or decimals"),
        (OURS + "1,2.000,1", "line 2: .* thousands or decimals"),
        (OURS + "0,1,1\n\n1,many,1", "line 4: prompt_tokens is 'many', but it isn't a number"),
        (OURS + "0,1,1\n#DIV/0!,1,1", "line 3: arrival_s"),
        (OURS + "n/a,1,1", "isn't a number"),
        (OURS + "0,1.5,1", "whole number"),
        (OURS.strip() + ",hash_block_tokens\n0,1,1,0", "at least one token"),
        (OURS + "0,-1,1", "negative"),
        (OURS + "nan,1,1", "line 2: arrival_s"),
        (OURS + "0,1", "line 2 has no output_tokens"),
        (OURS + "0,1,374,44", "line 2 has 4 values for 3 columns"),
        (OURS + "0,1,0", "no request with"),
        (OURS, "no requests"),
        ("time,in,out\n0,1,1", "arrival_s, prompt_tokens, output_tokens"),
        (
            '{"arrival_s": 0, "prompt_tokens": 1, "output_tokens": 1}\n{"arr',
            "line 2 isn't valid JSON",
        ),
        (gzip.compress(b"x" * 99, mtime=0)[:-9], "Can't read"),
    ],
)
def test_what_is_wrong_or_ambiguous_gets_its_file_line_and_cause(read, content, named):
    with pytest.raises(UsageError, match=named) as caught:
        read(content)
    assert "trace" in str(caught.value)


def test_priorities_and_hash_ids_come_through_csv(read):
    content = (
        'arrival_s,prompt_tokens,output_tokens,priority,hash_ids\n0,600,1,-1,"[7, 8]"\n1,9,1,,'
    )
    assert read(content) == [Arrival(0, 600, 1, -1, (7, 8)), Arrival(1, 9, 1)]


def test_bailians_hashes_stand_for_16_tokens_and_still_do_in_its_records(read):
    arrivals = read(
        "chat_id,parent_chat_id,timestamp,input_length,output_length,hash_ids\n"
        "1,-1,0,40,1,1 2 3\n2,1,0.5,50,1,1 2 4 5"
    )
    first, second = (arrival.prompt(number) for number, arrival in enumerate(arrivals))
    assert (len(first), len(second)) == (40, 50)
    assert (first[:32] == second[:32], first[32] == second[32]) == (True, False)
    assert read(encode(Record.of(arrival, "ferry", 1) for arrival in arrivals)) == arrivals


def test_a_trace_that_may_be_mooncakes_or_bailians_says_how_it_is_read(read, caplog):
    content = "chat_id,timestamp,input_length,output_length\n1,1000,1374,44\n2,5500,396,109"
    assert read(content) == EXPECTED
    assert "in ms" in caplog.text


def test_the_public_traces_read_whole(data):
    azure = read_trace(data / "traces" / "azure-2023-conversation.csv")
    assert (len(azure), max(a.prompt_tokens for a in azure)) == (19_366, 14_050)
    assert azure[-1].arrival_s // 60 == 58
    mooncake = read_trace(data / "traces" / "mooncake-conversation.jsonl")
    assert (len(mooncake), round(mooncake[-1].arrival_s / 60)) == (12_031, 59)
    assert all(len(a.hash_ids) == -(-a.prompt_tokens // 512) for a in mooncake)


def test_a_workload_has_its_rate_and_quantiles():
    arrivals = generate("chat", rate=4, count=20_000, seed=1)
    assert arrivals[-1].arrival_s == pytest.approx(5000, rel=0.03)
    prompts = np.quantile([a.prompt_tokens for a in arrivals], [0.5, 0.8, 0.95, 0.99])
    assert prompts == pytest.approx([74, 348, 1484, 3388], rel=0.06)
