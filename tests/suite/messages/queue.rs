//! Tests the messages that a lane produces for a queue target.

use std::{sync::Arc, time::Instant};

use replicate::internal::{
    lane::{Lane, LaneConfig},
    model::*,
};
use serde_json::Value as Json;

type RowImage = Vec<Option<Value<'static>>>;

fn build_user_row(id: i64, visits: i64) -> RowImage {
    vec![Some(Value::Int(id)), Some(Value::Int(visits))]
}

struct QueueFixture {
    lane: Lane,
    table: Arc<Table>,
}

impl QueueFixture {
    fn new(extra_options: &str) -> Self {
        let mappings_directory = tempfile::tempdir().unwrap();
        let output = "[[queue]]\ntopic = 'users'\nformat = 'debezium'\nschema = false";
        std::fs::write(
            mappings_directory.path().join("users.toml"),
            format!("table = 'shop.users'\n{output}\n{extra_options}"),
        )
        .unwrap();
        let column_type = ColumnType::Int { bytes: 4, unsigned: false };
        let build_column = |name: &str| Column {
            name: name.into(),
            kind: column_type.clone(),
            nullable: false,
            generated: None,
            style: None,
            limits: None,
        };
        let name = TableName::new("shop", "users");
        let columns = vec![build_column("id"), build_column("visits")];
        let table = Arc::new(Table { name: name.clone(), columns, key: vec![0], ..Table::default() });
        let mut lane = Lane::new(LaneConfig {
            collations: Default::default(),
            outputs: replicate::internal::mapping::load_mappings(
                mappings_directory.path(),
                &replicate::internal::connectors::list_section_parsers(),
                None,
            )
            .unwrap(),
            checkpoint: Checkpoint::default(),
            claimed_scopes: Vec::new(),
            empty_scopes: Vec::new(),
            max_batch_entries: 100,
            is_pipelined: false,
            rejected_write_policy: RejectedWritePolicy::DeleteEntry,
            job_filter: JobFilter::All,
            first_index_revision: None,
            supports_snapshot: true,
        });
        let definition = Some(TableDefinition { table: Some(table.clone()), is_confirmed: true });
        lane.apply_change(Change::SchemaChange(vec![SchemaChange {
            name,
            definition,
            affected_columns: AffectedColumns::NONE,
        }]));
        let mut fixture = Self { lane, table };
        fixture.drain_messages();
        fixture
    }

    fn apply_change(&mut self, kind: ChangeKind, images: Vec<RowImage>) {
        let table = self.table.clone();
        let images = Arc::new(images);
        self.lane.apply_change(Change::Rows(RowChanges {
            table,
            kind,
            images,
            metadata: EventMetadata::default(),
            requires_reread: false,
        }));
    }

    /// Commits the pending batch and returns the key, `op` and new `visits` value of each of its messages.
    fn drain_messages(&mut self) -> Vec<String> {
        let batch = self.lane.seal_batch().batch;
        self.lane.acknowledge_batch(Instant::now(), Vec::new());
        let format_write = |write: &Write| {
            let (topic, key) = split_member(batch.key(write));
            assert_eq!(topic, b"users");
            let summary = match batch.value(write).unwrap() {
                [] => "tombstone".to_owned(),
                body => {
                    let message: Json = serde_json::from_slice(body).unwrap();
                    format!("{} {}", message["op"].as_str().unwrap(), message["after"]["visits"])
                }
            };
            format!("{} {summary}", str::from_utf8(key).unwrap())
        };
        batch.writes.iter().map(format_write).collect()
    }
}

#[test]
fn key_change_or_filter_exit_publishes_delete_and_tombstone() {
    let mut fixture = QueueFixture::new("filter = 'visits < 9'");
    fixture.apply_change(
        ChangeKind::Update,
        vec![
            build_user_row(1, 0),
            build_user_row(1, 1),
            build_user_row(1, 1),
            build_user_row(2, 1),
            build_user_row(2, 1),
            build_user_row(2, 9),
        ],
    );
    fixture.apply_change(ChangeKind::Delete, vec![build_user_row(2, 9)]);
    fixture.apply_change(ChangeKind::Insert, vec![vec![Some(Value::Int(3)), None]; 2]);
    let expected = [
        r#"{"id":1} u 1"#,
        r#"{"id":1} d null"#,
        r#"{"id":1} tombstone"#,
        r#"{"id":2} c 1"#,
        r#"{"id":2} d null"#,
        r#"{"id":2} tombstone"#,
        r#""shop.users" m null"#,
    ];
    assert_eq!(fixture.drain_messages(), expected);
}

#[test]
fn warm_never_publishes_row_older_than_change() {
    let mut fixture = QueueFixture::new("warm = true");
    let read_request = fixture.lane.poll_read_request(true).unwrap();
    fixture.apply_change(ChangeKind::Update, vec![build_user_row(1, 0), build_user_row(1, 5)]);
    fixture.apply_change(ChangeKind::Delete, vec![build_user_row(2, 0)]);
    let chunk = Chunk {
        rows: Arc::new(vec![build_user_row(1, 0), build_user_row(2, 0), build_user_row(3, 0)]),
        next_key: None,
    };
    fixture.lane.complete_read(read_request.id, chunk, read_request.position.to_watermark());
    fixture.lane.apply_chunks();
    assert_eq!(
        fixture.drain_messages(),
        [r#"{"id":1} u 5"#, r#"{"id":2} d null"#, r#"{"id":2} tombstone"#, r#"{"id":3} r 0"#]
    );
}
