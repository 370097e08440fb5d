//! Finds the virtual columns whose values depend on the session that computes them.
//!
//! The server computes a virtual column in every statement. A row image therefore has the value for the writer's time
//! zone, locale and SQL mode, which can differ from the value that a read returns.

use std::sync::LazyLock;

use regex::Regex;

use crate::{
    model::{ColumnType, Table},
    util::quote_identifier,
};

/// The functions, type names and operators whose results depend only on their arguments, as the catalog prints them.
const SESSION_INDEPENDENT_FUNCTIONS: &str = "abs and ascii bin_to_uuid binary cast ceil ceiling char char_length \
    character_length coalesce concat concat_ws conv convert crc32 date datediff datetime day dayofmonth dayofweek \
    dayofyear decimal elt field find_in_set floor greatest hex hour if ifnull in inet6_aton inet6_ntoa inet_aton \
    inet_ntoa instr isnull json_array json_contains json_contains_path json_extract json_keys json_length json_object \
    json_query json_type json_unquote json_valid json_value lcase least left length locate lower lpad ltrim md5 minute \
    mod month not nullif octet_length or point pow power quarter replace reverse right round rpad rtrim second sha \
    sha1 sha2 sign sqrt st_latitude st_longitude st_x st_y substr substring substring_index time to_days trim truncate \
    ucase unhex upper uuid_to_bin weekday year";

/// Matches the expressions that MariaDB allows in a virtual column although their values change without any write.
static VOLATILE_EXPRESSION: LazyLock<Regex> = LazyLock::new(|| {
    let functions = "curdate|curtime|current_timestamp|sysdate|utc_date|utc_time|utc_timestamp|uuid|uuid_short|\
                     sys_guid|random_bytes|connection_id|current_user|current_role|user|database";
    Regex::new(&format!(r"\b(({functions})\(|(rand|unix_timestamp)\(\))")).expect("a valid pattern")
});

static FUNCTION_CALL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(\w+)\(").expect("a valid pattern"));

/// Records which of the `virtual_columns` of `table` depend on the session. Volatile ones become unsupported.
pub fn classify_virtual_columns(table: &mut Table, virtual_columns: &[usize]) {
    // A generated column can only reference the generated columns that precede it, so one pass is enough.
    for &index in virtual_columns {
        let column = &table.columns[index];
        let expression = column.generated.as_deref().unwrap_or_default().to_lowercase();
        let is_referenced = |name: &str| expression.contains(&quote_identifier(&name.to_lowercase()));
        let mut inputs = table.columns.iter().filter(|input| is_referenced(&input.name));
        if VOLATILE_EXPRESSION.is_match(&expression) {
            table.columns[index].kind = ColumnType::Unsupported { name: "non-deterministic VIRTUAL".into() };
            table.storage.session_dependent_columns.push(table.columns[index].name.clone());
        } else if matches!(column.kind, ColumnType::Timestamp { .. })
            || !has_only_independent_operations(&expression)
            || inputs.any(|input| {
                is_session_dependent(&input.kind) || table.storage.session_dependent_columns.contains(&input.name)
            })
        {
            table.storage.session_dependent_columns.push(column.name.clone());
        }
    }
}

/// A TIMESTAMP is converted to the session's time zone, and the SQL mode determines whether a CHAR is padded.
fn is_session_dependent(input_type: &ColumnType) -> bool {
    matches!(input_type, ColumnType::Timestamp { .. } | ColumnType::Text { fixed: true, .. })
}

fn has_only_independent_operations(expression: &str) -> bool {
    let is_independent = |function: &str| SESSION_INDEPENDENT_FUNCTIONS.split(' ').any(|name| name == function);
    // The scale of a quotient depends on `div_precision_increment`.
    !expression.contains(" / ") && FUNCTION_CALL.captures_iter(expression).all(|call| is_independent(&call[1]))
}
