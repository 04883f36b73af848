version: "2"
sql:
  - engine: sqlite
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: sqlite, out: sqlite, emit_prepared_queries: true}
  - engine: postgresql
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: postgres, out: postgres, sql_package: database/sql, emit_prepared_queries: true}
  - engine: postgresql
    schema: schema.sql
    queries: [queries.sql, pgx_queries.sql]
    gen:
      go: {package: native, out: native, sql_package: pgx/v5}
