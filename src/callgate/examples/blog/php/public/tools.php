<?php
// The blog's tools. callgate has validated the arguments and applied the policy before it posts here.

declare(strict_types=1);

require __DIR__ . '/../callgate.php';

// The query decides what is visible, so a private, deleted or foreign post is simply a missing one.
const VISIBLE_POST = "FROM posts WHERE id = :post_id AND blog_id = 1 AND visibility = 'public' AND deleted_at IS NULL";

function answer(int $status, array $data): never
{
    http_response_code($status);
    header('Content-Type: application/json');
    exit(json_encode($data, JSON_THROW_ON_ERROR));
}

function database(int $mode): PDO
{
    return new PDO('sqlite:' . setting('BLOG_DB'), options: [PDO::SQLITE_ATTR_OPEN_FLAGS => $mode]);
}

function get_post(array $arguments): never
{
    $query = database(PDO::SQLITE_OPEN_READONLY)->prepare('SELECT id, title, body ' . VISIBLE_POST);
    $query->execute(['post_id' => $arguments['post_id']]);
    answer(200, ['rows' => $query->fetchAll(PDO::FETCH_ASSOC)]);
}

function post_comment(array $arguments, string $author, string $key): never
{
    $database = database(PDO::SQLITE_OPEN_READWRITE);
    $database->prepare(
        'INSERT OR IGNORE INTO comments (post_id, idempotency_key, author, text) SELECT id, :key, :author, :text '
        . VISIBLE_POST
    )->execute(['post_id' => $arguments['post_id'], 'key' => $key, 'author' => $author, 'text' => $arguments['text']]);
    $stored = $database->prepare('SELECT 1 FROM comments WHERE idempotency_key = ?');
    $stored->execute([$key]);
    // A 4xx tells callgate that nothing happened, and the model reads the error.
    $stored->fetch() ? answer(200, ['published' => true]) : answer(404, ['error' => 'There is no such post.']);
}

// With errors on display, PHP would answer an uncaught exception with 200, which callgate takes for success.
set_exception_handler(function (Throwable $error): void {
    error_log((string) $error);
    answer(500, ['error' => 'The tool failed.']);
});

$body = file_get_contents('php://input');
if (!is_from_callgate($body, setting('CALLGATE_TOOL_SECRET'))) {
    answer(401, ['error' => 'The signature is wrong or too old.']);
}
$call = json_decode($body, true, flags: JSON_THROW_ON_ERROR);
// A request for facts or a check must run no tool. A 4xx would deny the call that it is about.
if (($call['type'] ?? null) !== 'tool.call') {
    answer(501, ['error' => 'Only tool.call is served here.']);
}
match ($call['tool'] ?? null) {
    'get_post' => get_post($call['arguments']),
    'post_comment' => post_comment($call['arguments'], $call['user']['id'], $call['idempotency_key']),
    default => answer(404, ['error' => 'There is no such tool.']),
};
