package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jmoiron/sqlx"

	"github.com/dblease/dblease/lease"
)

// This file makes a step's call. The same code serves dblease and the oracle.

func sqlWays() []string {
	return []string{"Get", "Get", "Select", "Each", "Exec", "Query", "sql.Exec", "prepared", "script", "Raw", "Raw script"}
}

func pgxWays() []string {
	return []string{"pgx.Query", "pgx.Query", "pgx.QueryRow", "pgx.Exec", "batch", "batch", "batch.BeginTx", "COPY", "Raw COPY"}
}

func pgxOptions() []string {
	return []string{
		"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol", "formats", "formats by OID", "NamedArgs", "rewriter",
	}
}

// target is where calls go. A nil field is an API that is not to be had there.
type target struct {
	sqlx interface {
		sqlx.ExecerContext
		GetContext(context.Context, any, string, ...any) error
		SelectContext(context.Context, any, string, ...any) error
	}
	sql interface {
		sqlx.ExecerContext
		sqlx.PreparerContext
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
	}
	pgx pgxAPI
	raw func(context.Context, func(native any) error) error
}

type pgxAPI interface {
	Begin(context.Context) (pgx.Tx, error)
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
}

// offers reports whether a way in is to be had.
func (t target) offers(way string) bool {
	switch {
	case strings.HasPrefix(way, "Raw"):
		return t.raw != nil
	case strings.HasPrefix(way, "pgx."), strings.HasPrefix(way, "batch"), way == "COPY":
		return t.pgx != nil
	}
	return t.sql != nil || way == "script"
}

// call is a step, ready to be made.
type call struct {
	step
	roles    *strings.Replacer
	began    time.Time
	oracle   bool
	leftOpen *[]func() // gets what closes any rows that the call leaves open
}

func (c call) make(ctx context.Context, t target) (o outcome) {
	defer func() {
		if cause := recover(); cause != nil {
			o = outcome{err: fmt.Errorf("panicked: %v", cause)}
		}
	}()
	query, args := c.query()
	switch c.Do {
	case "Get":
		return c.scanOne(func(dest any) error { return t.sqlx.GetContext(ctx, dest, query, args...) })
	case "Select", "Each":
		values, err := c.readAll(ctx, t, query, args)
		if err != nil {
			return outcome{err: err}
		}
		return outcome{rows: []string{fmt.Sprint(values)}}
	case "Exec":
		return fromResult(t.sqlx.ExecContext(ctx, query, args...))
	case "sql.Exec":
		return fromResult(t.sql.ExecContext(ctx, query, args...))
	case "Query":
		return c.readSQL(t.sql.QueryContext(ctx, query, args...))
	case "prepared":
		prepared, err := t.sql.PrepareContext(ctx, query)
		if err != nil {
			return outcome{err: err}
		}
		defer prepared.Close()
		return c.readSQL(prepared.QueryContext(ctx, args...))
	case "script":
		if t.sqlx == nil {
			return fromTag(t.pgx.Exec(ctx, query))
		}
		return fromResult(t.sqlx.ExecContext(ctx, query))
	case "pgx.Exec":
		return fromTag(t.pgx.Exec(ctx, query, args...))
	case "pgx.Query":
		return c.readPgx(t.pgx.Query(ctx, query, args...))
	case "pgx.QueryRow":
		return c.scanOne(func(dest any) error { return t.pgx.QueryRow(ctx, query, args...).Scan(dest) })
	case "batch", "batch.BeginTx":
		return c.sendBatch(ctx, t.pgx)
	case "COPY":
		return c.copyRow(ctx, t.pgx)
	}
	err := t.raw(ctx, func(native any) error {
		o = c.onNative(ctx, native, query, args)
		return o.err
	})
	o.err, o.early = err, false // that depends on what pgx itself has cached
	return o
}

func (c call) readAll(ctx context.Context, t target, query string, args []any) (values []sql.NullString, err error) {
	db, isLeased := t.sqlx.(*lease.DB)
	if c.Do == "Select" || !isLeased {
		err = t.sqlx.SelectContext(ctx, &values, query, args...)
		return values, err
	}
	for value, err := range lease.Each[sql.NullString](ctx, db, query, args...) {
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

func (c call) onNative(ctx context.Context, native any, query string, args []any) outcome {
	conn, isPgx := native.(*pgx.Conn)
	switch {
	case c.Do == "Raw COPY":
		return c.copyRow(ctx, conn)
	case isPgx && c.Do == "Raw script":
		return fromTag(conn.Exec(ctx, query))
	case isPgx:
		return c.readPgx(conn.Query(ctx, query, args...))
	}
	var named []driver.NamedValue
	for i, arg := range args {
		converted, err := driver.DefaultParameterConverter.ConvertValue(arg)
		if err != nil {
			return outcome{err: err}
		}
		named = append(named, driver.NamedValue{Ordinal: i + 1, Value: converted})
	}
	return fromResult(native.(driver.ExecerContext).ExecContext(ctx, query, named))
}

// query returns the text and the arguments of any call but a batch or a COPY.
func (c call) query() (string, []any) {
	if strings.HasSuffix(c.Do, "script") {
		var texts []string
		for _, s := range c.SQL {
			texts = append(texts, s.inline())
		}
		return c.roles.Replace(strings.Join(texts, "\n;")), nil
	}
	query, args := c.roles.Replace(c.SQL[0].Text), c.values(c.SQL[0])
	if c.Mishap == "Valuer panics" {
		args[0] = explosive{}
	}
	switch c.Option {
	case "", "serializable":
		return query, args
	case "NamedArgs":
		named := pgx.NamedArgs{}
		for i, arg := range args {
			named["p"+strconv.Itoa(i+1)] = arg
		}
		return placeholder.ReplaceAllString(query, "@p$1"), []any{named}
	case "rewriter":
		return "", append([]any{rewriteTo(query)}, args...)
	}
	return query, append([]any{c.option()}, args...)
}

var placeholder = regexp.MustCompile(`\$(\d)`)

func (c call) option() any {
	switch c.Option {
	case "formats":
		return pgx.QueryResultFormats{pgx.TextFormatCode}
	case "formats by OID":
		return pgx.QueryResultFormatsByOID{}
	}
	if c.oracle {
		return execMode(withoutCache(c.Option))
	}
	return execMode(c.Option)
}

func execMode(name string) pgx.QueryExecMode {
	return map[string]pgx.QueryExecMode{
		"cache_statement": pgx.QueryExecModeCacheStatement, "cache_describe": pgx.QueryExecModeCacheDescribe,
		"describe_exec": pgx.QueryExecModeDescribeExec, "exec": pgx.QueryExecModeExec, "simple_protocol": pgx.QueryExecModeSimpleProtocol,
	}[name]
}

// withoutCache returns the mode that the oracle uses in place of one of dblease's.
func withoutCache(mode string) string {
	if mode == "" || strings.HasPrefix(mode, "cache_") {
		return "describe_exec"
	}
	return mode
}

func (c call) values(s statement) (args []any) {
	for _, word := range s.Args {
		args = append(args, value(word, c.began))
	}
	return args
}

type rewriteTo string

func (r rewriteTo) RewriteQuery(_ context.Context, _ *pgx.Conn, _ string, args []any) (string, []any, error) {
	return string(r), args, nil
}

// onPurpose is the cause of each panic that a program asks for.
const onPurpose = "on purpose"

type explosive struct{}

func (explosive) Value() (driver.Value, error) { panic(onPurpose) }
func (*explosive) Scan(any) error              { panic(onPurpose) }

func (c call) scanOne(scan func(dest any) error) outcome {
	var cell sql.NullString
	var dest any = &cell
	if c.Mishap == "Scanner panics" && !c.oracle {
		dest = new(explosive)
	}
	if err := scan(dest); err != nil {
		return outcome{err: err}
	}
	return outcome{rows: []string{cell.String}}
}

func (c call) readSQL(rows *sql.Rows, err error) (o outcome) {
	if err != nil {
		return outcome{err: err, early: true}
	}
	types, _ := rows.ColumnTypes() // Err below repeats any failure
	cells, dest := make([]any, len(types)), make([]any, len(types))
	for i, t := range types {
		o.columns, dest[i] = append(o.columns, t.Name()+" "+t.DatabaseTypeName()), &cells[i]
	}
	for rows.Next() {
		o.err = cmp.Or(o.err, rows.Scan(dest...))
		o.rows = append(o.rows, describeRow(cells))
		if c.Mishap == "rows left open" && !c.oracle {
			*c.leftOpen = append(*c.leftOpen, func() { _ = rows.Close() })
			o.partial = true
			return o
		}
	}
	o.err = cmp.Or(o.err, rows.Err(), rows.Close())
	return o
}

func (c call) readPgx(rows pgx.Rows, err error) (o outcome) {
	if err != nil {
		rows.Close()
		return outcome{err: err, early: true}
	}
	for _, field := range rows.FieldDescriptions() {
		o.columns = append(o.columns, fmt.Sprint(field.Name, " ", field.DataTypeOID))
	}
	for rows.Next() {
		cells, _ := rows.Values() // Err below repeats any failure
		o.rows = append(o.rows, describeRow(cells))
		if c.Mishap == "rows left open" && !c.oracle {
			*c.leftOpen = append(*c.leftOpen, rows.Close)
			o.partial = true
			return o
		}
	}
	o.err, o.tag = rows.Err(), rows.CommandTag().String()
	return o
}

func (c call) sendBatch(ctx context.Context, api pgxAPI) (o outcome) {
	var b pgx.Batch
	if c.Do == "batch.BeginTx" {
		b.BeginTx(pgxTxOptions(c.Option))
	}
	for _, s := range c.SQL {
		b.Queue(c.roles.Replace(s.Text), c.values(s)...)
	}
	results := api.SendBatch(ctx, &b)
	for range b.Len() {
		part := c.readPgx(results.Query())
		part.early = false
		o.parts = append(o.parts, part)
		if part.err != nil {
			o.err = part.err
			break
		}
	}
	o.err = cmp.Or(o.err, results.Close())
	switch tx := results.Tx(); {
	case tx == nil:
	case c.Do == "batch":
		o.err = errors.Join(errors.New("the batch has a Tx, without a call of BeginTx"), tx.Rollback(ctx))
	case o.err != nil || c.Mishap == "rollback":
		_ = tx.Rollback(ctx)
	default:
		o.err = tx.Commit(ctx)
	}
	return o
}

func pgxTxOptions(option string) pgx.TxOptions {
	return map[string]pgx.TxOptions{"serializable": {IsoLevel: pgx.Serializable}, "read only": {AccessMode: pgx.ReadOnly}}[option]
}

// copyRow takes the statement's text for a table and a column.
func (c call) copyRow(ctx context.Context, api pgxAPI) outcome {
	table, column, _ := strings.Cut(c.SQL[0].Text, " ")
	n, err := api.CopyFrom(ctx, pgx.Identifier{table}, []string{column}, pgx.CopyFromRows([][]any{c.values(c.SQL[0])}))
	if err != nil {
		return outcome{err: err}
	}
	return outcome{tag: fmt.Sprint("COPY ", n)}
}
