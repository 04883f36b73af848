package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool"
)

// pgx keeps one prepared statement for each text, and can drop them only all together, with a DEALLOCATE that also drops
// the user's own and takes a transaction's snapshot. So this package keeps its own, by text and by what the names in it
// meant, and closes them with a message of the protocol.

const keptPrefix = "dblease_"

// keptKey names a kept statement. Its scope holds whatever else decided how the server read the text.
type keptKey struct {
	scope, query string
	own          bool // it is not shared between holders
	unnamed      bool // the call's mode asks the server to keep nothing
}

// name returns the statement's name on the server. Behind a transaction pooler that nobody has declared, a name may reach
// another client's statement, so two statements have the same name only if they mean the same.
func (k keptKey) name() string {
	sum := sha256.Sum256([]byte(k.scope + "\x00\x00" + k.query))
	return keptPrefix + hex.EncodeToString(sum[:20])
}

// kept is a statement that the server has described, and on a direct connection has also kept under a name.
type kept struct {
	*pgconn.StatementDescription
	params  pgconn.StatementDescription // the same with no columns, for which pgx then chooses no formats
	formats [nativeRows + 1][]int16     // of the columns
	shapes  [nativeRows + 1]*shape      // of its last result
}

// keeper holds the kept statements of one session.
type keeper struct {
	// Both are nil if the configuration asks for none. The second holds those that were parsed under temporary objects or
	// settings of the holder's own.
	shared, own *simplelru.LRU[keptKey, *kept]
	ownScope    string // stands for those objects and settings as they are now; it is made when first needed

	named   bool
	version *version // of the schema under which they were prepared
	closing []string // names that the server still has, to be closed along with the next Parse
}

func (k *keeper) init(cc *pgx.ConnConfig) {
	capacity := 0
	switch cc.DefaultQueryExecMode {
	case pgx.QueryExecModeCacheStatement:
		capacity, k.named = cc.StatementCacheCapacity, true
	case pgx.QueryExecModeCacheDescribe:
		capacity = cc.DescriptionCacheCapacity
	}
	evicted := func(_ keptKey, s *kept) {
		if s.Name != "" {
			k.closing = append(k.closing, s.Name)
		}
	}
	k.shared, _ = simplelru.NewLRU(capacity, evicted) // nil for a capacity of 0
	k.own, _ = simplelru.NewLRU(capacity, evicted)
}

func (k *keeper) forget() {
	if k.shared != nil {
		k.shared.Purge()
	}
	k.renew()
}

// renew follows a change to the session's temporary objects or settings.
func (k *keeper) renew() {
	k.ownScope = ""
	if k.own != nil {
		k.own.Purge()
	}
}

func (k *keeper) uniqueScope() string {
	if k.ownScope == "" {
		k.ownScope = rand.Text()
	}
	return k.ownScope
}

func (k *keeper) listOf(key keptKey) *simplelru.LRU[keptKey, *kept] {
	if key.own {
		return k.own
	}
	return k.shared
}

func (k *keeper) remove(key keptKey) {
	if list := k.listOf(key); list != nil {
		list.Remove(key)
	}
}

// onServer returns how many statements the server should have.
func (k *keeper) onServer() int {
	if !k.named || k.shared == nil {
		return 0
	}
	n := len(k.closing)
	for _, s := range append(k.shared.Values(), k.own.Values()...) {
		if s.Name != "" {
			n++
		}
	}
	return n
}

// keyOf returns the key for a statement, or for one of the texts of a batch.
func (c *conn) keyOf(s *statement, query string) keptKey {
	k := &c.session.keeper
	if current := c.pool.schema.Current(); k.version != current {
		k.forget()
		k.version = current
	}
	key := keptKey{scope: s.scope + c.settings.builtin, query: query, own: !c.shares(s)}
	if s.found.FoldsSettings || s.Class.Has(pool.Doubt) && s.private {
		key.scope += c.settings.custom
	}
	if key.own {
		key.scope += k.uniqueScope()
	}
	return key
}

// prepare finds or makes the statement for a key. Unless it may keep that, it only has the server describe it.
func (c *conn) prepare(ctx context.Context, key keptKey, keep bool) (s *kept, err error) {
	list, name := c.session.listOf(key), ""
	keep = keep && list != nil
	if keep {
		if s, ok := list.Get(key); ok {
			return s, nil
		}
	}
	if keep && c.session.named && !key.unnamed {
		name = key.name()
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
	if keep {
		list.Add(key, s)
	}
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
