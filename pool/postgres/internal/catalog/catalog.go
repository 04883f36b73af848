// Package catalog asks PostgreSQL what the names in a statement stand for, and judges the statement by the answers.
//
// It learns only about the objects that statements use, and keeps a bounded number of them. Each comes with a stamp, by which a
// later [Check] can tell whether it has changed.
package catalog

import (
	"encoding/json"
	"hash/maphash"
	"strconv"
	"strings"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// mostEntries bounds a catalog. At the bound, the entry that has gone unused for longest makes room.
const mostEntries = 100_000

type kind uint8

const (
	relations kind = iota
	functions
	types
	operators
	// A call or an operator may be found in any schema of the path. These two say which schemas have one of a name, so that a
	// name needs no entry for each tenant's schema.
	functionHomes
	operatorHomes
	access   // a schema, if the role that is the key's name may use it
	database // there is one such object
	kinds
)

// key asks for objects by schema and name, or for one by its OID.
type key struct {
	kind         kind
	schema, name string
	oid          uint32
}

// entry is the answer for a key, which may be no object at all. Goroutines may share it.
type entry struct {
	// These never change.
	key     key
	objects []*object
	stamp   uint64

	heldAt atomic.Uint64 // a summary of the whole schema at which it is known to have been true
}

// Asker sends queries to the server in one round trip, and returns a result for each.
type Asker func(queries []link.Step) ([]*pgconn.Result, error)

// Catalog holds what has been learnt. Goroutines may share it.
type Catalog struct {
	parent  *Catalog // supplies what this catalog lacks; may be nil
	entries *lru.Cache[key, *entry]

	forgot  atomic.Bool   // it has dropped an entry, on which a verdict may still rest
	summary atomic.Uint64 // of the whole schema at the last check that found no change, or 0
}

// New returns a catalog that knows only what its parent does. The parent may be nil.
func New(parent *Catalog) *Catalog { return newBounded(parent, mostEntries) }

func newBounded(parent *Catalog, size int) *Catalog {
	entries, _ := lru.New[key, *entry](size) // it fails only for size 0
	return &Catalog{parent: parent, entries: entries}
}

// Len returns how many names and objects are known.
func (c *Catalog) Len() int { return c.entries.Len() }

func (c *Catalog) get(k key) (*entry, bool) {
	e, ok := c.entries.Get(k)
	if !ok && c.parent != nil {
		return c.parent.get(k)
	}
	return e, ok
}

// put keeps any earlier answer, whose stamp must be there to show a change.
func (c *Catalog) put(e *entry) {
	if _, evicted := c.entries.ContainsOrAdd(e.key, e); evicted {
		c.forgot.Store(true)
	}
}

// Adopt adds all that another catalog has learnt.
func (c *Catalog) Adopt(other *Catalog) {
	for _, e := range other.entries.Values() {
		c.put(e)
	}
}

// Lasting returns the catalog without its parent, and without what it knows of a session's temporary objects.
func (c *Catalog) Lasting() *Catalog {
	lasting := New(nil)
	for _, e := range c.entries.Values() {
		if !isTemporary(e.key.schema) && !e.temporary() {
			lasting.put(e)
		}
	}
	return lasting
}

func isTemporary(schema string) bool { return strings.HasPrefix(schema, "pg_temp") }

func (e *entry) temporary() bool { return len(e.objects) > 0 && isTemporary(e.objects[0].Schema) }

// learn fetches the entries for some keys, in one round trip.
func (c *Catalog) learn(ask Asker, keys map[key]bool) error {
	var found []*entry
	for k := range keys {
		k.schema = strings.Clone(k.schema) // they may be parts of a huge statement
		k.name = strings.Clone(k.name)
		found = append(found, &entry{key: k})
	}
	err := askAbout(ask, found, objectQuery, func(e *entry, row [][]byte) error {
		var d description
		if err := json.Unmarshal(row[2], &d); err != nil {
			return err
		}
		e.objects = append(e.objects, d.digest())
		e.stamp += hash(row[1])
		return nil
	})
	if err != nil {
		return err
	}
	for _, e := range found {
		c.put(e)
	}
	return nil
}

var seed = maphash.MakeSeed() //nolint:gochecknoglobals // it never changes

func hash(stamp []byte) uint64 { return maphash.Bytes(seed, stamp) }

// askAbout sends one query for each kind among the entries' keys, all together. It passes each row to each, with the entry that the
// row's first column stands for.
func askAbout(ask Asker, entries []*entry, query func(kind) string, each func(*entry, [][]byte) error) error {
	var byKind [kinds][]*entry
	for _, e := range entries {
		byKind[e.key.kind] = append(byKind[e.key.kind], e)
	}
	var queries []link.Step
	var asked [][]*entry
	for _, group := range byKind {
		if len(group) > 0 {
			queries = append(queries, link.Step{SQL: query(group[0].key.kind), Params: arrays(group)})
			asked = append(asked, group)
		}
	}
	results, err := ask(queries)
	if err != nil {
		return err
	}
	for i, result := range results {
		for _, row := range result.Rows {
			position, err := strconv.Atoi(string(row[0]))
			if err == nil {
				err = each(asked[i][position-1], row)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// arrays lays the entries' keys out as three parameters: their schemas, names and OIDs.
func arrays(entries []*entry) [][]byte {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	params := make([][]byte, 3)
	for _, e := range entries {
		for i, text := range []string{e.key.schema, e.key.name, strconv.FormatUint(uint64(e.key.oid), 10)} {
			params[i] = append(params[i], `,"`+escape.Replace(text)+`"`...)
		}
	}
	for i := range params {
		params[i][0] = '{'
		params[i] = append(params[i], '}')
	}
	return params
}
