package postgres

import (
	"cmp"
	"context"
	"errors"
	"strconv"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// pgx keeps one prepared statement for each text, and can drop them only all together, with a DEALLOCATE that also drops
// the user's own and takes a transaction's snapshot. So this package keeps its own, by text and by what the names in it
// meant, and closes them with a message of the protocol.

const keptPrefix = "dblease_"

// keptKey names a kept statement. Its scope holds whatever else decided how the server read the text.
type keptKey struct{ scope, query string }

// kept is a statement that the server has described, and on a direct connection has also kept under a name.
type kept struct {
	*pgconn.StatementDescription
	params  pgconn.StatementDescription // the same with no columns, for which pgx then chooses no formats
	formats [nativeRows + 1][]int16     // of the columns
	shapes  [nativeRows + 1]*shape      // of its last result
}

// keeper holds the kept statements of one session.
type keeper struct {
	statements *simplelru.LRU[keptKey, *kept] // nil if the configuration asks for none
	named      bool
	version    *version // of the schema under which they were prepared
	serial     int
	closing    []string // names that the server still has, to be closed along with the next Parse
}

func (k *keeper) init(cc *pgx.ConnConfig) {
	capacity := 0
	switch cc.DefaultQueryExecMode {
	case pgx.QueryExecModeCacheStatement:
		capacity, k.named = cc.StatementCacheCapacity, true
	case pgx.QueryExecModeCacheDescribe:
		capacity = cc.DescriptionCacheCapacity
	}
	k.statements, _ = simplelru.NewLRU(capacity, func(_ keptKey, s *kept) { // nil for a capacity of 0
		if s.Name != "" {
			k.closing = append(k.closing, s.Name)
		}
	})
}

func (k *keeper) forget() {
	if k.statements != nil {
		k.statements.Purge()
	}
}

// onServer returns how many statements the server should have.
func (k *keeper) onServer() int {
	if !k.named || k.statements == nil {
		return 0
	}
	return k.statements.Len() + len(k.closing)
}

// prepare finds or makes the kept statement for a key.
func (c *conn) prepare(ctx context.Context, key keptKey) (s *kept, err error) {
	k := &c.session.keeper
	if current := c.pool.schema.Current(); k.version != current {
		k.forget()
		k.version = current
	}
	if s, ok := k.statements.Get(key); ok {
		return s, nil
	}
	name := ""
	if k.serial++; k.named {
		name = keptPrefix + strconv.Itoa(k.serial)
	}
	if tracer, ok := c.pool.tracer.(pgx.PrepareTracer); ok {
		ctx = tracer.TracePrepareStart(ctx, c.pgx, pgx.TracePrepareStartData{Name: name, SQL: key.query})
		defer func() { tracer.TracePrepareEnd(ctx, c.pgx, pgx.TracePrepareEndData{Err: err}) }()
	}
	description, err := c.describe(ctx, name, key.query)
	if err != nil {
		return nil, err
	}
	s = &kept{StatementDescription: description, params: pgconn.StatementDescription{ParamOIDs: description.ParamOIDs}}
	for _, field := range description.Fields {
		s.formats[decodedRows] = append(s.formats[decodedRows], binaryFormat(field.DataTypeOID))
		s.formats[nativeRows] = append(s.formats[nativeRows], c.pgx.TypeMap().FormatCodeForOID(field.DataTypeOID))
	}
	k.statements.Add(key, s)
	return s, nil
}

// describe parses a statement, and closes those that are no longer kept in the same round trip. The riders go first, since
// they decide what the text means, and what its failure spoils.
func (c *conn) describe(ctx context.Context, name, query string) (description *pgconn.StatementDescription, err error) {
	k, pipeline := &c.session.keeper, c.pgx.PgConn().StartPipeline(ctx)
	for _, old := range k.closing {
		pipeline.SendDeallocate(old)
	}
	for _, r := range c.riders() {
		pipeline.SendQueryParams(r.sql, r.params, nil, nil, nil)
	}
	pipeline.SendPrepare(name, query, nil)
	for err = pipeline.Sync(); err == nil && description == nil; {
		var result any
		if result, err = pipeline.GetResults(); result == nil && err == nil {
			err = errors.New("dblease: the server did not describe the statement")
		} else if err == nil {
			description, _ = result.(*pgconn.StatementDescription)
		}
	}
	if err = cmp.Or(err, pipeline.Close()); !pgconn.SafeToRetry(err) {
		k.closing, c.pending = k.closing[:0], nil
	}
	if err != nil {
		if name != "" {
			k.closing = append(k.closing, name) // the failure may have come after the Parse
		}
		return nil, err
	}
	description.Name, description.SQL = name, query
	return description, nil
}
