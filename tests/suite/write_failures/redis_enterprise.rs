//! A sharded Redis Enterprise database, imitated from its documentation by a proxy in front of a standalone server.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread,
};

use crate::harness::{TestHarness, USERS_REDIS_MAPPING, servers};

const SLOT_COUNT: u16 = 16_384;
const SHARD_COUNT: u16 = 4;
const BLOCKED_COMMANDS: [&str; 5] = ["ASKING", "CLUSTER", "CONFIG", "ROLE", "SELECT"];

fn compute_slot(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key) % SLOT_COUNT
}

fn find_shard(key: &str) -> u16 {
    compute_slot(key.as_bytes()) / (SLOT_COUNT / SHARD_COUNT)
}

/// Reads one RESP2 value. Appends its encoding to `frame`, and its bulk strings to `strings`.
fn read_value(reader: &mut impl BufRead, frame: &mut Vec<u8>, strings: &mut Vec<Vec<u8>>) -> io::Result<()> {
    let mut line = String::new();
    if reader.read_line(&mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    frame.extend(line.as_bytes());
    match (&line[..1], line[1..].trim().parse::<usize>()) {
        ("*", Ok(length)) => (0..length).try_for_each(|_| read_value(reader, frame, strings)),
        ("$", Ok(length)) => {
            let mut bytes = vec![0; length + 2];
            reader.read_exact(&mut bytes)?;
            frame.extend(&bytes);
            bytes.truncate(length);
            strings.push(bytes);
            Ok(())
        }
        _ => Ok(()),
    }
}

fn list_key_slots(name: &str, arguments: &[Vec<u8>]) -> Vec<u16> {
    let keys: Vec<_> = match name {
        "MULTI" | "EXEC" | "DISCARD" => Vec::new(),
        "DEL" => arguments.iter().collect(),
        "MSET" => arguments.iter().step_by(2).collect(),
        "EVAL" => arguments.iter().skip(2).take(1).collect(),
        _ => arguments.iter().take(1).collect(),
    };
    keys.into_iter().map(|key| compute_slot(key)).collect()
}

fn serve_client(mut client: TcpStream, server_port: u16) -> io::Result<!> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    client.set_nodelay(true)?;
    let mut requests = BufReader::new(client.try_clone()?);
    let mut replies = BufReader::new(server.try_clone()?);
    // The slots of the keys in the open transaction.
    let mut transaction_slots: Option<Vec<u16>> = None;
    loop {
        let mut request = Vec::new();
        let mut strings = Vec::new();
        read_value(&mut requests, &mut request, &mut strings)?;
        let name = String::from_utf8_lossy(&strings[0]).to_uppercase();
        if let Some(slots) = &mut transaction_slots {
            slots.extend(list_key_slots(&name, &strings[1..]));
        }
        let is_cross_slot = transaction_slots.as_ref().is_some_and(|slots| slots.iter().any(|slot| *slot != slots[0]));
        let mut error = None;
        match name.as_str() {
            "MULTI" => transaction_slots = Some(Vec::new()),
            "EXEC" | "DISCARD" => transaction_slots = None,
            _ if is_cross_slot => error = Some("CROSSSLOT Keys in request don't hash to the same slot"),
            "EVAL" if String::from_utf8_lossy(&strings[1]).contains("'INFO'") => {
                error = Some("ERR This Redis command is not allowed from script");
            }
            name if BLOCKED_COMMANDS.contains(&name) => error = Some("ERR command is not allowed"),
            _ => {}
        }
        // An unknown command makes the server abort the transaction, as it must after a refused command.
        server.write_all(if error.is_some() { b"*1\r\n$7\r\nREFUSED\r\n" } else { &request })?;
        let mut reply = Vec::new();
        read_value(&mut replies, &mut reply, &mut Vec::new())?;
        client.write_all(&error.map_or(reply, |error| format!("-{error}\r\n").into_bytes()))?;
    }
}

/// Starts the proxy on a loopback port, and returns that port.
fn start_proxy(server_port: u16) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || serve_client(client, server_port));
        }
    });
    port
}

#[tokio::test]
async fn sharded_endpoint_is_written_like_cluster_and_lost_shard_is_refreshed() {
    let harness = TestHarness::new().await;
    harness.create_users_table(50).await;
    let set_output = "[[redis]]\nkey = 'plan:{plan}'\ntype = 'set'\nmember = '{id}'\n";
    let json_output = "[[redis]]\nkey = 'json:{id}'\ntype = 'json'\n";
    harness.write_mapping("users", &format!("{USERS_REDIS_MAPPING}{set_output}{json_output}")).await;
    let proxy_port = start_proxy(harness.get_redis().await.port());
    harness.set_env("REPLICATE_REDIS", &servers::redis::build_url(proxy_port));
    harness.run_until_caught_up().await.assert_output_excludes("will retry");

    let service = harness.start_service().await;
    harness.execute_sql("UPDATE users SET plan = 'pro' WHERE id < 20; DELETE FROM users WHERE id > 40").await;
    harness.assert_converged().await;
    harness.run_cli(&["check"]).await.assert_success();
    harness.run_cli(&["verify"]).await.assert_success();
    assert_eq!(harness.get_warm_counts("users").await, [1, 1, 1]);

    let lost_shard = (find_shard("replicate:default:redis") + 1) % SHARD_COUNT;
    let keys: Vec<String> = harness.query_redis(&["KEYS", "*"]).await;
    let lost_keys = keys.iter().map(String::as_str).filter(|key| find_shard(key) == lost_shard);
    harness.query_redis::<()>(&["DEL"].into_iter().chain(lost_keys).collect::<Vec<_>>()).await;
    harness.assert_converged().await;
    service.stop().await.assert_success().assert_output_contains("lost writes");

    harness.query_redis::<()>(&["HSET", "replicate:default:redis", "shards", "{"]).await;
    harness.run_until_caught_up().await.assert_output_contains("part `shards` of the checkpoint is corrupt");
    harness.assert_targets_match_source().await;
}
