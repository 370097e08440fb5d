//! Fuzzes the decoding of table maps and rows events. Random bytes rarely match a table definition, so the first input
//! bytes select the columns from which both a definition and a matching table map are built.

#![no_main]

use std::sync::Arc;

use replicate::internal::{
    model::{Collation, Column, ColumnType as Type, Table},
    source::mysql::{
        charset::Charsets,
        rows::{Decoder, TableMap},
    },
};

/// Derives a column type from three input bytes, and returns it with its type code and metadata for a table map.
fn build_column([type_selector, first_byte, second_byte]: [u8; 3]) -> (Type, u8, Vec<u8>) {
    let (charset, max_char_bytes) =
        [("utf8mb4", 4), ("utf16", 4), ("ucs2", 2), ("utf32", 4)][usize::from(second_byte % 4)];
    let collation = Collation { charset: charset.into(), name: String::new() };
    let labels =
        (0..first_byte % 64 + 1).map(|label| if label == 5 { "?".into() } else { label.to_string() }).collect();
    let digits = first_byte % 7;
    let use_variant = second_byte >= 128;
    let length_bytes = first_byte % 4 + 1;
    let build_temporal = |kind, legacy_code, current_code| {
        if use_variant { (kind, legacy_code, vec![]) } else { (kind, current_code, vec![digits]) }
    };
    match type_selector % 20 {
        0 => {
            let (bytes, type_code) = [(1, 1), (2, 2), (3, 9), (4, 3), (8, 8)][usize::from(first_byte % 5)];
            (Type::Int { bytes, unsigned: use_variant }, type_code, vec![])
        }
        1 => (Type::Year, 13, vec![]),
        2 => (Type::Bit { bits: first_byte }, 16, vec![first_byte % 8, first_byte / 8]),
        3 => (Type::Decimal { precision: first_byte, scale: second_byte }, 246, vec![first_byte, second_byte]),
        4 => (Type::Float, 4, vec![4]),
        5 => (Type::Double, 5, vec![8]),
        6 => (Type::Date, 10, vec![]),
        7 => build_temporal(Type::DateTime { digits }, 12, 18),
        8 => build_temporal(Type::Timestamp { digits }, 7, 17),
        9 => build_temporal(Type::Time { digits }, 11, 19),
        10 => {
            let [low, high] = (u16::from(first_byte) * max_char_bytes).to_le_bytes();
            let kind = Type::Text { collation, max_chars: first_byte.into(), fixed: use_variant };
            if use_variant { (kind, 254, vec![254 ^ high << 4, low]) } else { (kind, 15, vec![low, high]) }
        }
        11 => (Type::Binary { max_bytes: first_byte.into(), fixed: true }, 254, vec![254, first_byte]),
        12 => (
            Type::Binary { max_bytes: (1 << (8 * length_bytes)) - 1, fixed: false },
            if use_variant { 140 } else { 252 },
            vec![length_bytes],
        ),
        13 => (Type::Enum { collation, labels }, 254, vec![247, 1]),
        14 => (Type::Set { collation, labels }, 254, vec![248, second_byte]),
        15 => (Type::Json, if use_variant { 252 } else { 245 }, vec![length_bytes]),
        16 => (Type::Geometry, 255, vec![length_bytes]),
        17 => (Type::Vector, 242, vec![length_bytes]),
        18 => {
            let types = [(Type::Uuid, 16), (Type::Inet6, 16), (Type::Inet4, 4)];
            let (kind, size) = types[usize::from(first_byte % 3)].clone();
            (kind, 254, vec![254, size])
        }
        _ => (Type::Unsupported { name: String::new() }, first_byte, vec![second_byte]),
    }
}

fn decode_input(mut input: &[u8]) -> Option<()> {
    let &[column_count, event_type, optional_length] = input.split_off(..3)? else { return None };
    let column_count = column_count % 8 + 1;
    let mut table = Table::default();
    let mut type_codes = Vec::new();
    let mut metadata = Vec::new();
    for &column_seed in input.split_off(..usize::from(column_count) * 3)?.as_chunks().0 {
        let (kind, type_code, column_metadata) = build_column(column_seed);
        table.columns.push(Column {
            name: "c".into(),
            kind,
            nullable: true,
            generated: None,
            style: None,
            limits: None,
        });
        type_codes.push(type_code);
        metadata.extend(column_metadata);
    }
    table.storage.row_end = Some(0);
    let table = Arc::new(table);
    let charsets = Charsets::default();
    if let Ok(table_map) = TableMap::parse(input) {
        _ = Decoder::new(&table_map, table.clone(), &charsets);
    }

    let optional_metadata = input.split_off(..usize::from(optional_length % 32))?;
    let table_map =
        [&[0; 12][..], &[column_count], &type_codes, &[metadata.len() as u8], &metadata, &[0xFF], optional_metadata]
            .concat();
    let decoder = Arc::new(Decoder::new(&TableMap::parse(&table_map).ok()?, table.clone(), &charsets).ok()?);
    let event_type = [23, 24, 25, 30, 31, 32, 39][usize::from(event_type % 7)];
    _ = decoder.decode(event_type, input.to_vec());
    let extra_header: &[u8] = if event_type >= 30 { &[2, 0] } else { &[] };
    let rows = decoder.decode(event_type, [&[0; 8], extra_header, &[column_count], input].concat()).ok()?;
    for row_index in 0..rows.image_count() {
        rows.is_current(row_index);
        for (column_index, column) in table.columns.iter().enumerate() {
            if let Ok(value) = rows.value(row_index, column_index) {
                replicate_fuzz::assert_encodable(&value, &column.kind);
            }
        }
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    decode_input(input);
});
