<?php
// Creates the blog's database, at the path in BLOG_DB, from the sample posts.

declare(strict_types=1);

require __DIR__ . '/callgate.php';

(new PDO('sqlite:' . setting('BLOG_DB')))->exec(file_get_contents(__DIR__ . '/../data.sql'));
