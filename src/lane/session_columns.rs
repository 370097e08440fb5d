//! Hides the values that the writer's session computed, so that the lane reads them from the source instead.

use std::sync::Arc;

use crate::model::{RowBlock, RowChanges, Unavailable, Value};

/// Returns `rows` without the values of its table's session-dependent columns, or `None` if the table has none.
pub fn mask_session_dependent_columns(rows: &RowChanges) -> Option<RowChanges> {
    let names = &rows.table.storage.session_dependent_columns;
    if names.is_empty() {
        return None;
    }
    let masked_columns = names.iter().filter_map(|name| rows.table.find_column(name)).collect();
    Some(RowChanges { images: Arc::new(MaskedBlock { images: rows.images.clone(), masked_columns }), ..rows.clone() })
}

struct MaskedBlock {
    images: Arc<dyn RowBlock>,
    masked_columns: Vec<usize>,
}

impl RowBlock for MaskedBlock {
    fn image_count(&self) -> usize {
        self.images.image_count()
    }

    fn size_in_bytes(&self) -> usize {
        self.images.size_in_bytes()
    }

    fn value(&self, image: usize, column: usize) -> Result<Value<'_>, Unavailable> {
        if self.masked_columns.contains(&column) { Err(Unavailable::Absent) } else { self.images.value(image, column) }
    }

    fn has_column(&self, image: usize, column: usize) -> bool {
        self.images.has_column(image, column)
    }

    fn is_current(&self, image: usize) -> bool {
        self.images.is_current(image)
    }
}
