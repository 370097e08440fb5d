//! Tests damaged binlog files, and the events that managed services add to the binlog. Both are made by editing files.

use std::{fs, ops::Range, os::unix::fs::FileExt, path::PathBuf};

use mysql_async::Row;

use crate::harness::{TestHarness, USERS_REDIS_MAPPING, servers::mysql::MysqlOptions};

const MAGIC_BYTES: usize = 4;
const HEADER_BYTES: usize = 19;
const CHECKSUM_BYTES: usize = 4;
// The offsets of fields in an event's header.
const TYPE_OFFSET: usize = 4;
const SIZE_OFFSET: usize = 9;
const FLAGS_OFFSET: usize = 17;
/// The type of an event that only Aurora writes.
const AURORA_EVENT_TYPE: u8 = 100;
const IGNORABLE_FLAG: u8 = 0x80;

/// A binlog file, and the first event in it that contains the text `marker`.
struct MarkedFile {
    path: PathBuf,
    content: Vec<u8>,
    event: Range<usize>,
}

/// Returns the range of the event in `content` that includes `offset`.
fn find_event(content: &[u8], offset: usize) -> Range<usize> {
    let mut event = 0..MAGIC_BYTES;
    while event.end <= offset {
        let size = u32::from_le_bytes(*content[event.end + SIZE_OFFSET..].first_chunk().unwrap());
        event = event.end..event.end + size as usize;
    }
    event
}

type DamageFile = fn(&MarkedFile);

impl MarkedFile {
    /// Executes `statements` in a new binlog file, which stays the active one.
    async fn write_statements(harness: &TestHarness, statements: &str) -> Self {
        harness.execute_sql("FLUSH BINARY LOGS").await;
        // MariaDB would otherwise log the text of each statement too.
        let setup = if harness.mysql.is_mariadb() { "SET binlog_annotate_row_events = OFF" } else { "DO 0" };
        harness.execute_sql(&format!("{setup}; {statements}")).await;
        let name: String = harness.query_rows::<Row>("SHOW BINARY LOGS").await.last().unwrap().get(0).unwrap();
        let path = harness.mysql.dir().join("data").join(name);
        let content = fs::read(&path).unwrap();
        let marker_offset = memchr::memmem::find(&content, b"marker").expect("the statements log the marker");
        let event = find_event(&content, marker_offset);
        Self { path, content, event }
    }

    fn open_file(&self) -> fs::File {
        fs::OpenOptions::new().write(true).open(&self.path).unwrap()
    }

    fn truncate_file(&self, length: usize) {
        self.open_file().set_len(length as u64).unwrap();
    }

    /// Applies `edit` to the event, and leaves its checksum as it was.
    fn corrupt_event(&self, edit: impl FnOnce(&mut [u8])) {
        let mut event = self.content[self.event.clone()].to_vec();
        edit(&mut event);
        self.open_file().write_all_at(&event, self.event.start as u64).unwrap();
    }

    /// Applies `edit` to the event, and updates its checksum.
    fn rewrite_event(&self, edit: impl FnOnce(&mut [u8])) {
        self.corrupt_event(|event| {
            let (data, checksum) = event.split_last_chunk_mut::<CHECKSUM_BYTES>().unwrap();
            edit(data);
            *checksum = crc32fast::hash(data).to_le_bytes();
        });
    }
}

#[tokio::test]
async fn unreadable_binlog_heals_by_refresh() {
    let harness = TestHarness::with_dedicated_mysql().await;
    harness.create_users_table(20).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness.run_until_caught_up().await;
    // Each case has a description, whether the damaged file is the active one, and the damage.
    let cases: [(&str, bool, DamageFile); 7] = [
        ("truncated in an event", false, |file| file.truncate_file(file.event.end - 5)),
        ("truncated in a transaction", false, |file| file.truncate_file(file.event.start)),
        ("truncated between transactions", false, |file| {
            file.truncate_file(find_event(&file.content, MAGIC_BYTES).end)
        }),
        ("deleted", false, |file| fs::remove_file(&file.path).unwrap()),
        ("bad checksum", true, |file| file.corrupt_event(|event| event[HEADER_BYTES] ^= 1)),
        ("unknown type", true, |file| file.rewrite_event(|event| event[TYPE_OFFSET] = AURORA_EVENT_TYPE)),
        ("undecodable rows", true, |file| file.rewrite_event(|event| event[HEADER_BYTES + 8..].fill(0xFF))),
    ];
    for (id, (description, is_active, damage_file)) in (1..).zip(cases) {
        println!("{description}");
        let statements =
            format!("UPDATE users SET plan = 'marker' WHERE id = {id}; DELETE FROM users WHERE id = 10 + {id}");
        let file = MarkedFile::write_statements(&harness, &statements).await;
        if !is_active {
            harness.execute_sql("FLUSH BINARY LOGS").await;
        }
        damage_file(&file);
        let output = harness.run_until_caught_up().await;
        harness.assert_targets_match_source().await;
        assert_eq!(harness.get_warm_counts("users").await, [1 + id], "{}", output.stderr);
    }
    // A crash also leaves a file without its last event, but loses nothing.
    harness.execute_sql("FLUSH BINARY LOGS; UPDATE users SET visits = 1").await;
    harness.mysql.restart().await.unwrap();
    let output = harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.get_warm_counts("users").await, [1 + cases.len() as u64], "{}", output.stderr);
}

#[tokio::test]
async fn internal_events_of_rds_and_aurora_have_no_effect() {
    let args = vec!["--performance-schema=OFF".to_owned()];
    let harness = TestHarness::with_mysql_options(MysqlOptions { args, ..Default::default() }).await;
    harness.create_users_table(2).await;
    harness.write_mapping("users", USERS_REDIS_MAPPING).await;
    harness
        .execute_sql(
            "CREATE TABLE mysql.rds_heartbeat2 (id INT PRIMARY KEY, value BIGINT); CREATE VIEW value AS SELECT 1;
             CREATE TABLE mysql.rds_sysinfo (name VARCHAR(25), value VARCHAR(50))",
        )
        .await;
    harness.run_until_caught_up().await;
    harness
        .execute_sql(
            "SET binlog_format = STATEMENT;
             INSERT INTO mysql.rds_heartbeat2(id, value) values (1,1700000000000) ON DUPLICATE KEY UPDATE value = 1;
             DELETE FROM mysql.rds_sysinfo where name = 'innodb_txn_key';
             USE mysql; UPDATE rds_heartbeat2 SET value = 2",
        )
        .await;
    let statements = "BEGIN; UPDATE users SET visits = 1; SAVEPOINT marker; DELETE FROM users WHERE id = 1; COMMIT";
    MarkedFile::write_statements(&harness, statements).await.rewrite_event(|event| {
        event[TYPE_OFFSET] = AURORA_EVENT_TYPE;
        event[FLAGS_OFFSET] |= IGNORABLE_FLAG;
    });
    harness.run_until_caught_up().await;
    harness.assert_targets_match_source().await;
    assert_eq!(harness.get_warm_counts("users").await, [1]);
}
