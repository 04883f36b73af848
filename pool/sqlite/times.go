package sqlite

import (
	"database/sql/driver"
	"fmt"
	"slices"
	"time"

	"github.com/dblease/dblease/internal/sqltext"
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
	usual timeForm
	// If that is another driver's, tables has the form of each table that holds times. Some may have only times that look like
	// those of CURRENT_TIMESTAMP, which dblease may have written.
	tables  map[string]timeForm
	warning string
}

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

// chooseTimeForms follows the other driver whose times a database holds, unless dblease has surely written some of its own.
func chooseTimeForms(columns []timeColumn) (timeForms, error) {
	foreign := slices.DeleteFunc(slices.Clone(columns), func(c timeColumn) bool { return len(c.foreignForms()) == 0 })
	if len(foreign) == 0 {
		return timeForms{}, nil
	}
	first, form := foreign[0], foreign[0].foreignForms()[0]
	other := slices.IndexFunc(foreign, func(c timeColumn) bool { return !slices.Equal(c.foreignForms(), []timeForm{form}) })
	mayBeOurs := slices.ContainsFunc(columns, timeColumn.mayBeOurs)
	switch {
	case slices.ContainsFunc(columns, timeColumn.surelyOurs), other >= 0 && mayBeOurs:
		return timeForms{warning: fmt.Sprintf("dblease: the column %s holds times in another driver's form, which a query's time does "+
			"not match, since the file has times in dblease's form too. Convert them, or choose a form with _time_format=%s or "+
			"_time_format=utc in the URL", first, form.parameter())}, nil
	case other >= 0:
		return timeForms{}, fmt.Errorf("it holds times in two forms (see the columns %s and %s), and a query's time can match only one. "+
			"Choose with _time_format=%s or _time_format=%s in the URL", first, foreign[other], stringForm.parameter(), offsetForm.parameter())
	case !mayBeOurs:
		return timeForms{usual: form}, nil
	}
	tables := map[string]timeForm{}
	for _, c := range columns {
		if c.mayBeOurs() {
			tables[sqltext.FoldASCII(c.table)] = ownForm
		}
	}
	for _, c := range foreign {
		tables[sqltext.FoldASCII(c.table)] = form
	}
	return timeForms{usual: form, tables: tables}, nil
}

// of returns the form for a statement's arguments. That is the usual one, unless all its tables that hold times have dblease's.
func (f timeForms) of(s *statement) timeForm {
	if f.tables == nil {
		return f.usual
	}
	names := slices.Concat(s.reads, s.writes)
	if s.compiled == nil { // the authorizer has not heard it yet
		for t := range sqltext.SQLite.Tokens(s.query) {
			if t.IsName() {
				names = append(names, tableName{name: sqltext.SQLite.Spell(t)})
			}
		}
	}
	chosen := f.usual
	for _, name := range names {
		form, holdsTimes := f.tables[name.name]
		if holdsTimes && form != ownForm {
			return form
		}
		if holdsTimes {
			chosen = ownForm
		}
	}
	return chosen
}
