use super::*;

fn classify_sql(sql: &str) -> Statement {
    classify_statement(sql, "shop", Dialect::default())
}

fn parse_table_name(name: &str) -> TableName {
    let (database, table) = name.split_once('.').unwrap_or(("shop", name));
    TableName::new(database, table)
}

fn build_expected(tables: &[&str], operation: Operation) -> Statement {
    build_ddl(tables.iter().copied().map(parse_table_name), operation)
}

/// Returns the operations of the clauses in `sql`, without the one that depends on its algorithm.
fn parse_operations(sql: &str) -> Vec<Operation> {
    parse_all_operations(sql).into_iter().filter(|operation| *operation != Operation::PossibleRebuild).collect()
}

fn parse_all_operations(sql: &str) -> Vec<Operation> {
    match classify_sql(sql) {
        Statement::Ddl(Ddl::Tables(mut effects)) if effects.len() == 1 => effects.remove(0).operations,
        other => panic!("expected DDL on one table, but `{sql}` is classified as {other:?}"),
    }
}

#[test]
fn comments_and_statement_prefixes_are_skipped() {
    for sql in [
        "/* deploy 7 */ TRUNCATE t;",
        "/*!50700 TRUNCATE t */",
        "TRUNCATE /*M! other */ t",
        "-- note\n# more\nTRUNCATE TABLE shop . t",
        "SET STATEMENT max_statement_time=60, sql_mode='FOR' FOR TRUNCATE t",
    ] {
        assert_eq!(classify_sql(sql), build_expected(&["t"], Operation::ChangeRows), "{sql}");
    }
    let mariadb = Dialect { is_mariadb: true, ..Dialect::default() };
    let statement = classify_statement("/*M!100100 truncate table `t` */", "shop", mariadb);
    assert_eq!(statement, build_expected(&["t"], Operation::ChangeRows));
}

#[test]
fn rename_drop_and_exchange_replace_all_named_tables() {
    for (sql, tables) in [
        ("RENAME TABLE wait TO nowait, `a``b`.to WAIT 3 TO tables", &["wait", "nowait", "a`b.to", "tables"][..]),
        ("CREATE TABLE t SELECT a FROM u UNION (SELECT a FROM v)", &["t"]),
        ("DROP TABLE IF EXISTS wait, x.cascade CASCADE", &["wait", "x.cascade"]),
        ("ALTER TABLE t ADD c INT, RENAME TO x.u", &["t", "x.u"]),
        ("ALTER TABLE t EXCHANGE PARTITION p0 WITH TABLE x.u", &["t", "x.u"]),
    ] {
        assert_eq!(classify_sql(sql), build_expected(tables, Operation::Replace), "{sql}");
    }
}

#[test]
fn harmless_clauses_have_no_operations() {
    for sql in [
        "ALTER TABLE t ADD INDEX i (a, b), COMMENT 'DROP PARTITION, DROP a' ROW_FORMAT=DYNAMIC, ALGORITHM=INPLACE",
        "ALTER TABLE t ALTER COLUMN a SET DEFAULT 3, RENAME INDEX i TO j, ADD CONSTRAINT c CHECK (a > 0)",
        "ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES u (id) ON DELETE RESTRICT",
        "/*!40000 ALTER TABLE t DISABLE KEYS */",
        "CREATE INDEX `on` USING BTREE ON t (a)",
    ] {
        assert_eq!(parse_operations(sql), [], "{sql}");
    }
}

#[test]
fn only_an_in_place_algorithm_rules_out_a_rebuild() {
    for statement in ["ALTER TABLE t ADD CHECK (a > 0), LOCK=SHARED", "CREATE INDEX i ON t (a)", "DROP INDEX i ON t"] {
        for (option, may_rebuild) in [("", true), ("ALGORITHM=DEFAULT", true), ("ALGORITHM = inplace", false)] {
            let sql = format!("{statement} {option}");
            assert_eq!(parse_all_operations(&sql).contains(&Operation::PossibleRebuild), may_rebuild, "{sql}");
        }
    }
}

#[test]
fn syntax_outside_the_allow_list_fails_closed() {
    for clause in
        ["ENGINE=BLACKHOLE", "INSERT_METHOD=LAST", "ADD SYSTEM VERSIONING", "ADD c NEWTYPE", "MODIFY c INT NEWFLAG"]
    {
        assert_eq!(parse_operations(&format!("ALTER TABLE t {clause}")), [Operation::Replace], "{clause}");
    }
    for sql in
        ["IMPORT TABLE FROM 't.sdi'", "CREATE NEWOBJECT t", "TRUNCATE t u", "RENAME TABLE t u", "DROP TABLE \"t\""]
    {
        assert_eq!(classify_sql(sql), Statement::Ddl(Ddl::Unknown), "{sql}");
    }
}

#[test]
fn column_types_are_normalized() {
    for (definition, expected_type) in [
        ("BOOL NOT NULL DEFAULT TRUE", Some("tinyint")),
        ("NUMERIC ZEROFILL DEFAULT -1.5e-3 COMMENT 'x'", Some("decimal(10,0) unsigned zerofill")),
        ("DOUBLE PRECISION (9, 2) UNSIGNED FIRST", Some("double(9,2) unsigned")),
        ("NATIONAL CHAR VARYING(5) DEFAULT _utf8'a' 'b' AFTER first", Some("varchar(5)")),
        ("ENUM('a ', \"it's\") CHARACTER SET latin1", Some("enum('a','it''s')")),
        ("TIMESTAMP(6) NULL DEFAULT NOW(6) ON UPDATE NOW(6)", Some("timestamp(6)")),
        ("TEXT(300)", None),
    ] {
        let operations = parse_operations(&format!("ALTER TABLE t ADD vector {definition}"));
        let [Operation::AddColumn(column)] = &operations[..] else { panic!("{definition}: {operations:?}") };
        assert_eq!(column.column_type.as_deref(), expected_type, "{definition}");
    }
}

#[test]
fn logged_write_lists_only_tables_it_can_modify() {
    let list_written_tables = |sql| match classify_sql(sql) {
        Statement::Write { tables, .. } => tables,
        other => panic!("expected a write, but `{sql}` is classified as {other:?}"),
    };
    assert_eq!(list_written_tables("REPLACE INTO percona.sums SELECT * FROM t"), [parse_table_name("percona.sums")]);
    assert!(list_written_tables("UPDATE u JOIN t ON u.a = t.a SET t.b = 1").contains(&parse_table_name("t")));
    assert_eq!(list_written_tables("DELETE FROM u WHERE a IN (SELECT a FROM t)"), [parse_table_name("u")]);
    assert_eq!(classify_sql("SELECT `shop`.`bump`(1)"), Statement::UnknownWrite);
}

#[test]
fn statements_on_other_objects_are_ignored() {
    for sql in [
        "CREATE DEFINER=`a`@`b` TRIGGER x AFTER INSERT ON t FOR EACH ROW TRUNCATE u",
        "DROP /*!40005 TEMPORARY */ TABLE IF EXISTS t",
        "CREATE TEMPORARY TABLE t (a INT)",
        "ALTER USER a IDENTIFIED BY 'x'",
        "DROP SPATIAL REFERENCE SYSTEM 9000",
        "ANALYZE TABLE t UPDATE HISTOGRAM ON a",
        "# only a comment",
    ] {
        assert_eq!(classify_sql(sql), Statement::Ignored, "{sql}");
    }
}
