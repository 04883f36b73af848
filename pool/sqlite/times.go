package sqlite

import (
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// SQLite compares times as text, so a query finds a stored time only if its argument is written in the same form. This file
// chooses the form, from what survey.go has found in the database.

// timeForm is a way to write a time.
type timeForm uint8

const (
	ownForm    timeForm = iota // UTC with no offset, as CURRENT_TIMESTAMP writes it, so that times compare correctly as text
	stringForm                 // time.Time's String, which modernc writes by default
	offsetForm                 // with an offset, as mattn/go-sqlite3 writes it
	driverForm                 // whatever the URL asks of modernc
)

func (f timeForm) bind(t time.Time) driver.Value {
	switch f {
	case ownForm:
		return t.UTC().Format("2006-01-02 15:04:05.999999999")
	case stringForm:
		return t.String()
	case offsetForm:
		return t.Format("2006-01-02 15:04:05.999999999-07:00")
	}
	return t
}

// parameter returns the value of _time_format that comes closest to a form.
func (f timeForm) parameter() string {
	return [...]string{ownForm: "utc", stringForm: "string_no_monotonic", offsetForm: "sqlite"}[f]
}

// timeForms says how a pool writes times. It never changes.
type timeForms struct {
	usual   timeForm
	tables  map[string]timeTable // those that hold times; nil unless some hold another driver's
	warning string
}

// timeTable is a table that holds times.
type timeTable struct {
	form    timeForm
	claim   claim
	columns []string
}

// claim says how strongly a table asks for its form. Among a statement's tables, the strongest wins.
type claim uint8

const (
	noClaim     claim = iota
	maybeOurs         // its times look like those of CURRENT_TIMESTAMP, and dblease may have written them
	otherDriver       // another driver has written some
	surelyOurs        // dblease has written some
)

// findTimeForms looks at the database, unless the URL has made the choice.
func (c *conn) findTimeForms() (timeForms, error) {
	switch t := c.pool.target; {
	case t.ownTimes:
		return timeForms{usual: ownForm}, nil
	case t.formatsTimes():
		return timeForms{usual: driverForm}, nil
	}
	columns, err := c.surveyTimes()
	if err != nil {
		return timeForms{}, err
	}
	return chooseTimeForms(columns)
}

// chooseTimeForms lets each table keep the form that it has, so that nothing which is written later changes the choice. A table with
// no times gets another driver's form only if the whole file looks like that driver's.
func chooseTimeForms(columns []timeColumn) (timeForms, error) {
	foreign := slices.DeleteFunc(slices.Clone(columns), func(c timeColumn) bool { return len(c.foreignForms()) == 0 })
	if len(foreign) == 0 {
		return timeForms{}, nil
	}
	forms := timeForms{usual: foreign[0].foreignForms()[0], tables: map[string]timeTable{}}
	for _, c := range columns {
		t := forms.tables[sqltext.FoldASCII(c.table)]
		if form, claim := c.claim(); claim > t.claim {
			t.form = form
			t.claim = claim
		}
		if c.mayHoldTimes() {
			t.columns = append(t.columns, c.name)
		}
		forms.tables[sqltext.FoldASCII(c.table)] = t
	}
	ours := slices.ContainsFunc(columns, func(c timeColumn) bool { return c.saw&sawPrecise != 0 || c.saw&sawCoarse != 0 && !c.clocked })
	for _, c := range foreign {
		form := forms.tables[sqltext.FoldASCII(c.table)].form
		if ours || form != forms.usual {
			forms.usual = ownForm
		}
		if slices.Equal(c.foreignForms(), []timeForm{form}) {
			continue
		}
		problem := fmt.Sprintf("the column %s holds times in another form than others in its table, and a query's time can match only one. "+
			"Convert them, or choose with _time_format=%s, %s or %s in the URL", c, stringForm.parameter(), offsetForm.parameter(), ownForm.parameter())
		if !ours {
			return timeForms{}, errors.New(problem)
		}
		forms.warning = "dblease: " + problem
	}
	return forms, nil
}

// noteTimes hears of a column that the statement reads, or with none of a table that it writes.
func (s *statement) noteTimes(forms timeForms, table, column string) {
	t, known := forms.tables[table]
	if known && (column == "" && s.Class.Has(pool.Write) || slices.Contains(t.columns, column)) && !slices.Contains(s.timed, table) {
		s.timed = append(s.timed, table)
	}
}

// of returns the form for a statement's arguments.
func (f timeForms) of(s *statement) timeForm {
	if f.tables == nil {
		return f.usual
	}
	strongest := timeTable{form: f.usual}
	consider := func(table string) {
		if t := f.tables[table]; t.claim > strongest.claim {
			strongest = t
		}
	}
	for _, table := range s.timed {
		consider(table)
	}
	if strongest.claim == noClaim {
		for _, table := range s.reads {
			consider(table.name)
		}
	}
	if s.compiled == nil { // the authorizer has not heard it yet
		for t := range sqltext.SQLite.Tokens(s.query) {
			if t.IsName() {
				consider(sqltext.SQLite.Spell(t))
			}
		}
	}
	return strongest.form
}
