package classify

import (
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// pragma classifies PRAGMA [schema.]name [= value | (value)].
func (c *classifier) pragma(ts sqltext.Tokens) pool.Class {
	at := 1
	if ts.At(2).Is(".") {
		at = 3
	}
	name, value, assigns := ts.At(at).Value(), ts.At(at+2).Value(), len(ts) > at+1
	switch name {
	case "optimize", "wal_checkpoint", "incremental_vacuum":
		c.lasting = true
		c.Opaque = true
		return pool.Write
	case "table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo", "foreign_key_list",
		"foreign_key_check", "integrity_check", "quick_check":
		return pool.Volatile
	}
	if !assigns {
		return pool.Volatile
	}
	c.Pragmas = append(c.Pragmas, name)
	on := value == "on" || value == "1" || value == "true" || value == "yes"
	if name == "foreign_keys" {
		if !c.Class.Has(pool.Boundary) {
			c.KeysOn = c.KeysOn || on
			c.KeysOff = c.KeysOff || !on
		}
		c.KeysOffInTx = c.KeysOffInTx || c.inTx && !on && !c.KeysOff
	}
	switch {
	case name == "user_version", name == "application_id", name == "schema_version":
		c.lasting = true
		c.Opaque = true
		return pool.Write
	case name == "foreign_keys" && on, name == "journal_mode" && value == "wal", name == "busy_timeout":
		return pool.State // start-up code sends these by habit, and the pool has already seen to them
	}
	return onlyState
}
