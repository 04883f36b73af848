package catalog

import (
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/classify"
)

// The exported fields in this file are as the queries name them. Nothing changes once digest has returned it.

// object is a relation, function, type, operator or schema.
type object struct {
	OID          uint32
	Schema, Name string
	Builtin      bool
	Runs         *tree    // what runs when it is read or called
	Calls        []uint32 // further functions that do

	// At most one of these is set.
	Relation *relation
	Function *function
	Database *struct {
		CachesIDs   bool
		WatchesDDL  bool
		ColumnPages int // the size of pg_attribute
	}
}

type relation struct {
	Kind, Owner string
	Unlogged    bool
	RowType     uint32
	Columns     []string // in the order of their numbers
	Quantities  []int    // the columns that hold times or numbers
	Generated   []int    // those that are computed from others
	Children    []uint32 // partitions and heirs

	// What a write may run.
	Policies *tree
	Defaults *tree // with its constraints and the expressions of its indexes
	Domains  *tree // the constraints of its columns' types
	Triggers []trigger
	Rules    []rule
	Cascades []cascade
}

type trigger struct {
	Name       string
	Function   uint32
	Type       uint8 // its events, and the bits below
	Columns    []int // of UPDATE OF
	Deferrable bool
	When       *tree
	Tables     [2]string // its names for the old rows and the new
	Args       []byte    // each followed by a zero byte
}

const (
	forEachRow = 1
	before     = 2
	insteadOf  = 64
)

func (t *trigger) events() classify.Events { return classify.Events(t.Type) }

type rule struct {
	Event  classify.Events
	Action *tree
}

// cascade is a foreign key that changes the rows of its table along with those that they refer to.
type cascade struct {
	Table              uint32
	OnDelete, OnUpdate classify.Events // what it then does to its table
	Keys               []int           // the columns that it refers to
	Columns            []int           // its own
}

type function struct {
	Language, Volatility, Signature string
	Symbol                          string // its name in C
	Converts, Variadic              bool
	Generic, TakesRow               bool // its first argument may have any type, or has that of a row
	Args, Optional                  int
	FirstArg                        uint32
	Defaults                        *tree    // of its arguments
	Definer                         string   // the role as which it runs, if it is SECURITY DEFINER
	Settings                        []string // from its SET clauses, as name=value

	body *classify.Body // nil if it is compiled
}

// description is an object as the server sends it.
type description struct {
	object
	Source string // of a function
}

// digest replaces a function's source by what matters of it.
func (d *description) digest() *object {
	o := d.object
	f := o.Function
	switch {
	case f == nil, o.Builtin:
	case f.Language == "c", f.Language == "internal":
		f.Symbol = d.Source
	case f.Language == "sql":
		f.body = new(classify.SQLBody(d.Source))
	case f.Language == "plpgsql":
		f.body = new(classify.PLpgSQLBody(d.Source))
	default:
		f.body = new(classify.UnreadBody(f.Language, d.Source))
	}
	return &o
}

func (o *object) fullName() string { return o.Schema + "." + o.Name }

// names returns the names of the columns with the given numbers.
func (r *relation) names(numbers []int) (names []string) {
	for _, n := range numbers {
		if n >= 1 && n <= len(r.Columns) {
			names = append(names, r.Columns[n-1])
		}
	}
	return names
}

func (r *relation) hasColumn(name string) bool { return slices.Contains(r.Columns, name) }

func (r *relation) hasQuantity(name string) bool {
	return slices.Contains(r.Quantities, slices.Index(r.Columns, name)+1)
}

// setting returns the value that one of the function's SET clauses gives to a setting.
func (f *function) setting(name string) (value string, ok bool) {
	for _, clause := range f.Settings {
		if value, ok = strings.CutPrefix(clause, name+"="); ok {
			return value, true
		}
	}
	return "", false
}

// hides reports whether the server, for a call with so many arguments, passes over a function in a later schema because of this one.
func (f *function) hides(later *function, args int) bool {
	return args != classify.AnyCount && f.takes(args) && f.Signature == later.Signature && f.Variadic == later.Variadic
}

func (f *function) takes(args int) bool {
	return args == classify.AnyCount || args >= f.Args-f.Optional && (args <= f.Args || f.Variadic)
}
