//! Lists the server's collations, to resolve the ids and names that logged statements contain.

use mysql_async::{Conn, prelude::Queryable};

use crate::model::Collation;

#[derive(Default)]
pub struct CollationList(Vec<ListedCollation>);

struct ListedCollation {
    id: u16,
    collation: Collation,
    /// Whether it is the default collation of its character set.
    is_default: bool,
}

impl CollationList {
    pub async fn load(conn: &mut Conn) -> Result<Self, mysql_async::Error> {
        // MariaDB lists a collation that serves several character sets without an id in the first view.
        const COLLATIONS_SQL: &str = "SELECT id, collation_name, character_set_name, is_default <=> 'Yes' \
            FROM information_schema.collations WHERE id IS NOT NULL \
            /*M!101001 UNION SELECT id, full_collation_name, character_set_name, is_default <=> 'Yes' \
            FROM information_schema.collation_character_set_applicability */";
        let build_entry = |(id, name, charset, is_default)| ListedCollation {
            id,
            collation: Collation { charset, name },
            is_default,
        };
        Ok(Self(conn.query_map(COLLATIONS_SQL, build_entry).await?))
    }

    pub fn find_by_id(&self, id: u16) -> Option<&Collation> {
        self.find_collation(|entry| entry.id == id)
    }

    pub fn find_by_name(&self, name: &str) -> Option<&Collation> {
        self.find_collation(|entry| is_same_name(&entry.collation.name, name))
    }

    pub fn find_default(&self, charset: &str) -> Option<&Collation> {
        self.find_collation(|entry| entry.is_default && is_same_name(&entry.collation.charset, charset))
    }

    fn find_collation(&self, predicate: impl Fn(&ListedCollation) -> bool) -> Option<&Collation> {
        Some(&self.0.iter().find(|entry| predicate(entry))?.collation)
    }
}

/// Compares the names of collations or character sets, in which `utf8` is an alias of `utf8mb3`.
fn is_same_name(left: &str, right: &str) -> bool {
    let strip_alias = |name: &'_ str| name.replacen("utf8mb3", "utf8", 1);
    left == right || left.starts_with("utf8") && strip_alias(left) == strip_alias(right)
}
