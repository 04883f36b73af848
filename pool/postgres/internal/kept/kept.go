// Package kept holds the prepared statements of one connection.
//
// pgx keeps one for each text, and can drop them only all together, with a DEALLOCATE that also drops the user's own and takes
// a transaction's snapshot. So this package keeps its own, and closes them with a message of the protocol.
//
// It guarantees that a statement is found only under the key and the epoch with which it was prepared, that two statements have
// the same name on the server only if they have the same key, and that every statement which it drops is closed there too.
package kept

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"strings"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool/postgres/internal/decode"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// Prefix starts the name of each statement on the server.
const Prefix = "dblease_"

// longestText bounds the memory that one statement can hold on to.
const longestText = 1 << 20

// Key says which statement a call may use.
type Key struct {
	SQL     string
	Scope   string // whatever else decides how the server reads the text
	Own     bool   // it was read under temporary objects or settings of the holder's own
	Unnamed bool   // the call's mode asks the server to keep nothing
}

// name returns the statement's name on the server. Behind a transaction pooler that nobody has declared, a name may reach
// another client's statement, so it is a hash of all that the statement means.
func (k Key) name() string {
	sum := sha256.Sum256([]byte(k.Scope + "\x00\x00" + k.SQL))
	return Prefix + hex.EncodeToString(sum[:20])
}

// Epoch counts the changes that outdate statements.
type Epoch struct {
	Schema uint64 // outdates all
	Own    uint64 // outdates those whose key is Own
}

// Statement is a text that the server has described. If it has a name, the server has also kept it.
type Statement struct {
	*pgconn.StatementDescription
	Params  pgconn.StatementDescription // the same with no columns, for which pgx then chooses no formats
	Formats []int16                     // in which package decode wants the columns

	Decoded, Native *decode.Shape // of its last results in those two forms
}

// Want is a statement that a call needs.
type Want struct {
	Key
	Keep      bool // it may be used again
	Statement *Statement
}

// Cache belongs to whoever has the connection.
type Cache struct {
	shared, own *simplelru.LRU[Key, *Statement] // both nil if the configuration asks for none
	capacity    int
	named       bool
	epoch       Epoch
	closing     []string // names that the server still has, to be closed along with the next Parse
}

// New returns an empty cache of the size that cc asks for.
func New(cc *pgx.ConnConfig) *Cache {
	c := &Cache{named: cc.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement}
	capacity := cc.DescriptionCacheCapacity
	if c.named {
		capacity = cc.StatementCacheCapacity
	}
	c.capacity = capacity
	evicted := func(_ Key, s *Statement) { c.close(s.Name) }
	c.shared, _ = simplelru.NewLRU(capacity, evicted) // nil for a capacity of 0
	c.own, _ = simplelru.NewLRU(capacity, evicted)
	return c
}

func (c *Cache) close(name string) {
	if name != "" {
		c.closing = append(c.closing, name)
	}
}

// Named reports whether the server keeps the statements. Otherwise only their descriptions are kept, here.
func (c *Cache) Named() bool { return c.named && c.shared != nil }

// Capacity returns how many statements it keeps.
func (c *Cache) Capacity() int { return c.capacity }

// KeepUp drops what the changes up to an epoch have outdated.
func (c *Cache) KeepUp(epoch Epoch) {
	if c.shared == nil || c.epoch == epoch {
		return
	}
	if c.epoch.Schema != epoch.Schema {
		c.shared.Purge()
	}
	c.own.Purge()
	c.epoch = epoch
}

// Clear drops all statements. With gone, the server has dropped them already.
func (c *Cache) Clear(gone bool) {
	if c.shared != nil {
		c.shared.Purge()
		c.own.Purge()
	}
	if gone {
		c.closing = nil
	}
}

func (c *Cache) listOf(key Key) *simplelru.LRU[Key, *Statement] {
	if key.Own {
		return c.own
	}
	return c.shared
}

// Remove drops one statement.
func (c *Cache) Remove(key Key) {
	if list := c.listOf(key); list != nil {
		list.Remove(key)
	}
}

// OnServer returns how many statements the server should have.
func (c *Cache) OnServer() int {
	if !c.Named() {
		return 0
	}
	n := len(c.closing)
	for _, s := range append(c.shared.Values(), c.own.Values()...) {
		if s.Name != "" {
			n++
		}
	}
	return n
}

// Find fills in a want from the cache, and reports whether it could.
func (c *Cache) Find(w *Want) (found bool) {
	w.Keep = w.Keep && c.shared != nil && len(w.SQL) <= longestText
	if w.Keep {
		w.Statement, found = c.listOf(w.Key).Get(w.Key)
	}
	return found
}

// NameFor returns the name that Prepare would give a want's statement.
func (c *Cache) NameFor(w *Want) string {
	if w.Keep && c.named && !w.Unnamed {
		return w.name()
	}
	return ""
}

// Prepare fills in the wants that Find could not, in one round trip. The prelude goes first, since it decides what the texts mean
// and what their failure spoils. If the server refuses a text, Prepare returns its want with the error.
//
// A statement that is dropped to make room stays on the server until the next Prepare, so all the wants of one call can be used.
func (c *Cache) Prepare(ctx context.Context, l *link.Link, prelude []link.Step, wants []*Want) (refused *Want, err error) {
	pipeline := l.Pg.StartPipeline(ctx)
	for _, name := range c.closing {
		pipeline.SendDeallocate(name)
	}
	for _, step := range prelude {
		pipeline.SendQueryParams(step.SQL, step.Params, nil, nil, nil)
	}
	var distinct []*Want
	first := make(map[Key]*Want, len(wants))
	for _, w := range wants {
		if first[w.Key] == nil {
			first[w.Key] = w
			distinct = append(distinct, w)
			pipeline.SendPrepare(c.NameFor(w), w.SQL, nil)
		}
	}
	descriptions, reached, err := receive(pipeline, len(c.closing)+len(prelude), len(distinct))
	l.Sent(err)
	if pgconn.SafeToRetry(err) {
		return nil, err
	}
	c.closing = c.closing[:0]
	for i, description := range descriptions {
		c.add(distinct[i], description)
	}
	if err != nil && reached && len(descriptions) < len(distinct) {
		refused = distinct[len(descriptions)]
		c.close(c.NameFor(refused)) // the failure may have come after the Parse
	}
	for _, w := range wants {
		w.Statement = first[w.Key].Statement
	}
	return refused, err
}

// receive reads a pipeline that has the given number of other results before its descriptions. reached says that all those succeeded.
func receive(pipeline *pgconn.Pipeline, others, wanted int) (descriptions []*pgconn.StatementDescription, reached bool, err error) {
	err = pipeline.Sync()
	for err == nil && len(descriptions) < wanted {
		result, failure := pipeline.GetResults()
		switch result := result.(type) {
		case *pgconn.StatementDescription:
			descriptions = append(descriptions, result)
		case *pgconn.ResultReader:
			_, failure = result.Close()
		case nil:
			failure = cmp.Or(failure, errors.New("dblease: the server did not describe the statement"))
		}
		if failure == nil {
			others--
		}
		err = failure
	}
	return descriptions, others <= 0, cmp.Or(err, pipeline.Close())
}

func (c *Cache) add(w *Want, description *pgconn.StatementDescription) {
	if w.Keep {
		w.SQL = strings.Clone(w.SQL) // it may be a part of a huge string
	}
	description.Name = c.NameFor(w)
	description.SQL = w.SQL
	w.Statement = &Statement{
		StatementDescription: description,
		Params:               pgconn.StatementDescription{ParamOIDs: description.ParamOIDs},
		Formats:              decode.FormatsOf(description.Fields),
	}
	if w.Keep {
		c.listOf(w.Key).Add(w.Key, w.Statement)
	}
}
