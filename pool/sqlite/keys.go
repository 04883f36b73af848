package sqlite

import (
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/dblease/dblease/internal/classify"
)

// A migration turns foreign keys off, copies a table and drops the old one. If they are in fact still on, the drop
// cascades to the rows that refer to it. This file makes that an error.

var errForeignKeys = errors.New("dblease: SQLite ignores PRAGMA foreign_keys inside a transaction; " +
	"set it in a lease, before the transaction begins")

// guardKeys refuses a PRAGMA foreign_keys that would have no effect, and a DROP TABLE that counts on one. Some tools,
// GORM among them, discard the first error.
func (c *conn) guardKeys(v *classify.Verdict) error {
	refused := len(v.Drops) > 0 && !v.KeysOff && c.pool.keysRefused.Load()
	if !refused && !v.KeysOn && !v.KeysOff && !v.KeysOffInTx {
		return nil
	}
	on := c.value("PRAGMA foreign_keys") == int64(1)
	if on && v.KeysOffInTx || c.inTx && (on && v.KeysOff || !on && v.KeysOn) {
		return errForeignKeys
	}
	if refused && on {
		if err := c.checkDrops(v.Drops); err != nil {
			return err
		}
	}
	if v.KeysOn || v.KeysOff {
		c.pool.keysRefused.Store(false)
	}
	return nil
}

func (c *conn) checkDrops(tables []string) error {
	for _, table := range tables {
		children, err := c.ask(`SELECT t.name FROM sqlite_schema t, pragma_foreign_key_list(t.name) k
			WHERE t.type = 'table' AND k."table" = ? COLLATE NOCASE AND k.on_delete NOT IN ('NO ACTION', 'RESTRICT')`,
			driver.NamedValue{Ordinal: 1, Value: table})
		if err != nil {
			return err
		}
		if len(children) > 0 {
			return fmt.Errorf("dblease: dropping %q would change rows of %q, because an earlier PRAGMA foreign_keys=OFF "+
				"was refused; migrate inside Run and outside any transaction, or send PRAGMA foreign_keys=ON to go ahead",
				table, children[0][0])
		}
	}
	return nil
}
