//! Reads the sample of a table's rows.

use std::collections::BTreeMap;

use mysql_async::{Conn, prelude::Queryable};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    captured_row::{build_member, extract_key, parse_captured_row},
    counters::RemovalCounters,
    sample::{Partition, Reading, RowState, Sample, SampledRow},
    schema::MonitoredTable,
};
use crate::{
    model::{Key, RowFilter, Selection},
    source::mysql::select::{self, quote_table},
    util::quote_identifier,
};

/// The number of rows that are sampled at each end of a partition.
const END_ROW_COUNT: usize = 4;
/// The number of rows that the checksums of all partitions of a table cover together.
const CHECKSUM_ROW_COUNT: usize = 20_000;
/// The number of partitions that one statement reads.
const PARTITIONS_PER_QUERY: usize = 50;

/// A partition's index, a row's key as JSON, and the row's checksum. The key is NULL for the checksum of a partition.
type ResultRow = (Option<usize>, Option<Vec<u8>>, u64);

/// Returns a sample without rows, which proves nothing about its table.
pub fn build_empty_sample(monitored: &MonitoredTable, counters: RemovalCounters) -> Sample {
    let columns = &monitored.table.columns;
    let layout: Vec<_> = monitored
        .usage
        .output_columns
        .iter()
        .map(|index| &columns[*index])
        .map(|column| (&column.name, &column.kind))
        .collect();
    Sample {
        key_columns: monitored.table.key.iter().map(|index| columns[*index].name.clone()).collect(),
        layout: xxh3_64(&serde_json::to_vec(&layout).expect("column types serialize to JSON")),
        counters,
        partitions: vec![Partition::default()],
        ..Sample::default()
    }
}

/// Reads a new sample of `monitored`, and the rows of its `previous` one. `counters` must be from before this call.
pub async fn fetch_reading(
    conn: &mut Conn,
    monitored: &MonitoredTable,
    previous: &Sample,
    counters: RemovalCounters,
) -> mysql_async::Result<Reading> {
    let table = &monitored.table;
    let mut sample = build_empty_sample(monitored, counters);
    // The history partitions of a system-versioned table repeat the keys of its current rows.
    if monitored.properties.is_partitioned && table.storage.row_end.is_none() {
        sample.partitions = fetch_partitions(conn, monitored).await?;
    }
    let mut checksums = BTreeMap::new();
    if table.key.is_empty() {
        return Ok(Reading::new(previous, sample, checksums));
    }

    let mut row_counts = vec![0; sample.partitions.len()];
    for sql in build_queries(monitored, previous, &sample) {
        for (partition, key_json, checksum) in conn.query::<ResultRow, _>(sql).await? {
            let Some(key_json) = key_json else {
                if let Some(index) = partition {
                    sample.partitions[index].checksum = Some(checksum);
                }
                continue;
            };
            let key = extract_key(&parse_captured_row(&key_json, table), table);
            let Some(key) = key else { continue };
            checksums.insert(key.clone(), checksum);
            if let Some(index) = partition {
                let row = SampledRow { partition, state: RowState::Unchanged { checksum } };
                row_counts[index] += usize::from(sample.rows.insert(key, row).is_none());
            }
        }
    }
    for (partition, row_count) in sample.partitions.iter_mut().zip(row_counts) {
        partition.is_complete = row_count < 2 * END_ROW_COUNT;
    }
    Ok(Reading::new(previous, sample, checksums))
}

/// Returns whether any row with one of `keys` is outside the partitions that `sample` covers incompletely.
pub async fn has_row_in_small_partition(
    conn: &mut Conn,
    monitored: &MonitoredTable,
    sample: &Sample,
    keys: Vec<Key>,
) -> mysql_async::Result<bool> {
    let large_partitions = sample.partitions.iter().filter(|partition| !partition.is_complete);
    let names: Vec<_> =
        large_partitions.filter_map(|partition| partition.name.as_deref()).map(quote_identifier).collect();
    if names.is_empty() {
        return Ok(sample.partitions.iter().any(|partition| partition.is_complete));
    }
    let table = quote_table(&monitored.table.name);
    let condition = build_key_condition(monitored, keys);
    let sql = format!(
        "SELECT (SELECT COUNT(*) FROM {table} WHERE {condition}) > \
         (SELECT COUNT(*) FROM {table} PARTITION ({}) WHERE {condition})",
        names.join(", ")
    );
    Ok(conn.query_first(sql).await? != Some(false))
}

async fn fetch_partitions(conn: &mut Conn, monitored: &MonitoredTable) -> mysql_async::Result<Vec<Partition>> {
    const PARTITIONS_SQL: &str = "SELECT IFNULL(subpartition_name, partition_name) FROM information_schema.partitions \
        WHERE table_schema = ? AND table_name = ? ORDER BY 1";
    let table = &monitored.table.name;
    let build_partition = |name| Partition { name, ..Partition::default() };
    conn.exec_map(PARTITIONS_SQL, (&table.database, &table.table), build_partition).await
}

fn build_queries(monitored: &MonitoredTable, previous: &Sample, sample: &Sample) -> Vec<String> {
    let table = &monitored.table;
    let table_name = quote_table(&table.name);
    let refer_to_column = |index: &usize| format!("t.{}", quote_identifier(&table.columns[*index].name));
    let key_members: Vec<_> = table.key.iter().map(|index| build_member("t", &table.columns[*index])).collect();
    let key_json = format!("CONCAT(JSON_OBJECT({}))", key_members.join(", "));
    let column_checksums = monitored.usage.output_columns.iter().map(refer_to_column);
    let column_checksums: Vec<_> = column_checksums.map(|column| format!("IFNULL(CRC32({column}), -1)")).collect();
    let checksum = format!("CRC32(CONCAT_WS(',', {}))", column_checksums.join(", "));
    let key_columns: Vec<_> = table.key.iter().map(refer_to_column).collect();
    let ascending = key_columns.join(", ");
    let descending = format!("{} DESC", key_columns.join(" DESC, "));

    let build_selects = |(index, partition): (usize, &Partition)| {
        let partition_clause = partition.name.as_deref().map(|name| format!("PARTITION ({})", quote_identifier(name)));
        let source = format!("{table_name} {} AS t", partition_clause.unwrap_or_default());
        let select = format!("SELECT {index}, {key_json}, {checksum} FROM {source}");
        let mut sql = format!(
            "({select} ORDER BY {ascending} LIMIT {END_ROW_COUNT}) UNION ALL \
             ({select} ORDER BY {descending} LIMIT {END_ROW_COUNT})"
        );
        if partition.name.is_some() {
            let row_count = CHECKSUM_ROW_COUNT / sample.partitions.len();
            sql += &format!(
                " UNION ALL (SELECT {index}, NULL, IFNULL(SUM(checksum), 0) FROM \
                 (SELECT {checksum} AS checksum FROM {source} ORDER BY {ascending} LIMIT {row_count}) AS checksums)"
            );
        }
        sql
    };
    let mut selects: Vec<_> = sample.partitions.iter().enumerate().map(build_selects).collect();
    if !previous.rows.is_empty() && previous.key_columns == sample.key_columns {
        let condition = build_key_condition(monitored, previous.rows.keys().cloned().collect());
        selects.push(format!("(SELECT NULL, {key_json}, {checksum} FROM {table_name} AS t WHERE {condition})"));
    }
    selects.chunks(PARTITIONS_PER_QUERY).map(|selects| selects.join(" UNION ALL ")).collect()
}

fn build_key_condition(monitored: &MonitoredTable, keys: Vec<Key>) -> String {
    let selection = Selection { table: monitored.table.clone(), columns: Vec::new(), joins: Vec::new() };
    let filter = RowFilter::Matching { path: Vec::new(), columns: monitored.table.key.clone(), values: keys };
    select::build_condition(&selection, &filter)
}
