package clients

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
)

type author struct {
	ID        int64
	Name      string `gorm:"uniqueIndex"`
	CreatedAt time.Time
	Posts     []post `gorm:"constraint:OnDelete:CASCADE"`
}

type post struct {
	ID       int64
	AuthorID int64
	Title    string
}

// strictAuthor is a later version of author. SQLite can only get there by making the table anew.
type strictAuthor struct {
	ID        int64
	Name      string `gorm:"uniqueIndex;not null;default:'anonymous'"`
	CreatedAt time.Time
	Email     string
}

func (strictAuthor) TableName() string { return "authors" }

// openGORM returns a database in which Ada has written two posts.
func openGORM(t *testing.T, b testdb.Backend) (*lease.DB, *gorm.DB) {
	db := openEmpty(t, b.URL(t))
	dialect := postgres.New(postgres.Config{Conn: db.SQL()})
	if b == testdb.SQLite {
		dialect = sqlite.New(sqlite.Config{Conn: db.SQL()})
	}
	orm, err := gorm.Open(dialect, &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, db.Run(t.Context(), "migrate", func(ctx context.Context) error {
		return orm.WithContext(ctx).AutoMigrate(&author{}, &post{})
	}))
	require.NoError(t, orm.Create(&author{Name: "Ada", Posts: []post{{Title: "Notes"}, {Title: "Engines"}}}).Error)
	return db, orm
}

func TestGORM(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db, orm := openGORM(t, b)
		request(t, db, func(ctx context.Context) {
			orm := orm.WithContext(ctx)
			store{
				read: func(context.Context) (string, error) {
					var a author
					err := orm.First(&a, 1).Error
					return a.Name, err
				},
				rename: func(_ context.Context, name string) error {
					return orm.Model(&author{ID: 1}).Update("name", name).Error
				},
			}.visit(ctx, t, db)

			refused := errors.New("refused")
			assert.NoError(t, orm.Transaction(func(tx *gorm.DB) error {
				assert.ErrorIs(t, tx.Transaction(func(tx *gorm.DB) error {
					return errors.Join(tx.Create(&post{AuthorID: 1, Title: "Undone"}).Error, refused)
				}), refused)
				return tx.Transaction(func(tx *gorm.DB) error { return tx.Create(&post{AuthorID: 1, Title: "Kept"}).Error })
			}))

			for range 2 {
				var a author
				assert.NoError(t, orm.Preload("Posts", func(tx *gorm.DB) *gorm.DB { return tx.Order("id") }).Take(&a).Error)
				var titles []string
				for _, p := range a.Posts {
					titles = append(titles, p.Title)
				}
				assert.Equal(t, []string{"Notes", "Engines", "Kept"}, titles)
				assert.WithinDuration(t, time.Now(), a.CreatedAt, 10*time.Minute)
			}
			assert.True(t, dberrors.IsUniqueViolation(orm.Create(&author{Name: "Grace"}).Error))
			assert.True(t, dberrors.IsForeignKeyViolation(orm.Create(&post{AuthorID: 9}).Error))
			assert.EqualValues(t, 1, db.Totals(ctx).Checkouts)
			assert.EqualValues(t, 4, db.Totals(ctx).CacheHits)
		})
	})
}

// GORM drops the error of PRAGMA foreign_keys = OFF, and goes on to drop the table.
func TestGORMMigrationKeepsChildRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		db, orm := openGORM(t, b)
		migrate := func(ctx context.Context) error { return orm.WithContext(ctx).AutoMigrate(&strictAuthor{}) }
		kept := func() {
			var posts int64
			require.NoError(t, orm.Model(&post{}).Count(&posts).Error)
			require.EqualValues(t, 2, posts)
		}
		if b == testdb.SQLite {
			assert.ErrorContains(t, migrate(t.Context()), "inside Run")
			kept()
			assert.ErrorContains(t, db.InTx(t.Context(), nil, migrate), "inside Run")
			kept()
		}
		require.NoError(t, db.Run(t.Context(), "migrate", migrate))
		kept()
		require.NoError(t, orm.Create(&strictAuthor{Email: "someone@example.com"}).Error)
		_, err := db.Exec("INSERT INTO authors (name) VALUES (NULL)")
		require.ErrorContains(t, err, b.Pick("NOT NULL", "not-null"))
	})
}
