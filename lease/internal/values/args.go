package values

import (
	"database/sql"
	"database/sql/driver"
	"fmt"
	"time"
)

// Converter turns arguments into what a backend takes.
type Converter struct {
	Native bool // the backend takes any type
}

// Convert converts one argument, as database/sql would for this backend.
func (c Converter) Convert(arg any) (any, error) {
	switch arg.(type) {
	case int, int64, string, time.Time:
		return arg, nil
	}
	if c.Native {
		return arg, nil
	}
	return driver.DefaultParameterConverter.ConvertValue(arg)
}

// Append converts the arguments of a call that does not pass through database/sql, and adds them to dest.
func (c Converter) Append(dest []driver.NamedValue, args []any) ([]driver.NamedValue, error) {
	for i, arg := range args {
		value := driver.NamedValue{Ordinal: i + 1}
		if named, ok := arg.(sql.NamedArg); ok {
			value.Name = named.Name
			arg = named.Value
		}
		var err error
		value.Value, err = c.Convert(arg)
		if err != nil {
			return dest, fmt.Errorf("argument %d: %w", i+1, err)
		}
		dest = append(dest, value)
	}
	return dest, nil
}
